-- The steps that store, lease and settle messages. It follows layout.lua.

local MOST_MOVED = 1000 -- to ready in one call, which keeps other clients waiting

-- A queue that has a worker exists, so that a request to restart can reach that worker.
local function create()
  go_on_even_if_full()
  if not version then call('HSET', meta, 'version', VERSION) end
end
steps.create = create

local function adopt_bare_messages(count, room)
  count = math.min(count, call('LLEN', inbox))
  local last = count > 0 and reserve_numbers(count)
  for at = 1, count do
    local ticket, body = string.format(TICKET, 100, last + at), call('LINDEX', inbox, 0)
    call('HSET', messages, ticket, body)
    place(ticket, 0)
    call('LTRIM', inbox, 1, -1)
    room = room - #body
    if room <= 0 then break end
  end
end

local function record_death(ticket, abandonments)
  local last_error = call('HGET', errors, ticket)
  call('HSET', errors, ticket, abandonments[last_error] or abandonments[''])
end

local function make_ready(source, abandonments)
  local found = call('ZRANGEBYSCORE', source, '-inf', now, 'WITHSCORES', 'LIMIT', 0, MOST_MOVED)
  local members, times = {}, {}
  for at = 1, #found, 2 do
    local ticket = ticket_of(found[at])
    place(ticket, 0)
    if abandonments then record_death(ticket, abandonments) end
    append(times, ticket, found[at + 1])
    members[#members + 1] = found[at]
  end
  call_with('HSET', due, times)
  call_with('ZREM', source, members)
end

local function store(row, number)
  local body, priority, delay, count, last_error, failed_id = unpack(row, 1, 6)
  local ticket = string.format(TICKET, 100 - priority, number)
  call('HSET', messages, ticket, body)
  if count > 0 or last_error then write_history(ticket, count, last_error) end
  place(ticket, delay, failed_id)
  return ticket
end

function steps.put(rows)
  local last = reserve_numbers(#rows)
  for at, row in ipairs(rows) do store(row, last + at) end
end

-- A receipt is the ticket with its lease's token, so a stale one matches nothing in `leased`.
function steps.lease(count, room, seconds, token, abandonments)
  create()
  make_ready(leased, abandonments)
  make_ready(delayed)
  adopt_bare_messages(count, room)
  local rows, texts = read(call('ZRANGE', ready, 0, count - 1), room, stored_body)
  local counts, leases, ends_at = {}, {}, tostring(now + seconds)
  for _, row in ipairs(rows) do
    row[3] = row[3] + 1
    append(counts, row[1], string.format('%d', row[3]))
    append(leases, ends_at, row[1] .. token)
  end
  call_with('HSET', attempts, counts)
  call_with('ZADD', leased, leases)
  if #rows > 0 then call('ZREMRANGEBYRANK', ready, 0, #rows - 1) end
  return { cmsgpack.pack(rows), texts }
end

-- This step and the next return the positions, from 0, of the receipts whose lease is lost.
function steps.extend(receipts, seconds)
  go_on_even_if_full()
  local lost = {}
  for at, receipt in ipairs(receipts) do
    local ends_at = call('ZSCORE', leased, receipt)
    if ends_at then
      call('ZADD', leased, math.max(tonumber(ends_at), now + seconds), receipt)
    else
      lost[#lost + 1] = at - 1
    end
  end
  return lost
end

function steps.acknowledge(receipts)
  local tickets, lost = {}, {}
  for at, receipt in ipairs(receipts) do
    if call('ZREM', leased, receipt) == 1 then
      tickets[#tickets + 1] = ticket_of(receipt)
    else
      lost[#lost + 1] = at - 1
    end
  end
  delete(tickets)
  return lost
end

-- The id must match too, since a server that has lost its latest writes may reuse a ticket.
function steps.acknowledge_late(rows)
  local tickets, is_done = {}, {}
  for _, row in ipairs(rows) do
    local ticket, id = ticket_of(row[1]), row[2]
    if has_id(ticket, stored_body(ticket), id) then
      leave_failed(ticket, id)
      tickets[#tickets + 1], is_done[ticket] = ticket, true
    end
  end
  if #tickets == 0 then return end
  call_with('ZREM', ready, tickets)
  call_with('ZREM', delayed, tickets)
  for _, receipt in ipairs(call('ZRANGE', leased, 0, -1)) do
    if is_done[ticket_of(receipt)] then call('ZREM', leased, receipt) end
  end
  delete(tickets)
end

-- Those that come with an id are set aside, and the others are released.
function steps.settle(rows, delay)
  go_on_even_if_full()
  for _, row in ipairs(rows) do
    local receipt, count, last_error, failed_id = unpack(row, 1, 4)
    if call('ZSCORE', leased, receipt) then
      write_history(ticket_of(receipt), count, last_error)
      place(ticket_of(receipt), delay, failed_id)
      call('ZREM', leased, receipt)
    end
  end
end

function steps.join(member, size, result)
  go_on_even_if_full()
  call('HSETNX', group, member, result)
  return call('HLEN', group) >= tonumber(size) and call('HGETALL', group)
end

function steps.forget()
  call('DEL', group)
end

function steps.retry(limit, wanted)
  go_on_even_if_full()
  local ids = {}
  for at, each in ipairs(find_failed(limit, wanted)) do
    local ticket, id = unpack(each)
    call('HDEL', attempts, ticket)
    call('HSET', retried, ticket, '1')
    call('HSET', due, ticket, now)
    place(ticket, 0)
    leave_failed(ticket, id)
    ids[at] = id
  end
  return ids
end

function steps.purge_failed(limit)
  local tickets = {}
  for at, each in ipairs(find_failed(limit)) do
    leave_failed(unpack(each))
    tickets[at] = each[1]
  end
  delete(tickets)
  return #tickets
end

function steps.set_mark(name, value)
  go_on_even_if_full()
  call('HSET', meta, 'version', VERSION, 'mark:' .. name, value)
end
