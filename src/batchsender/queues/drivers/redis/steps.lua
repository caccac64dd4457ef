-- Every step of a queue. ARGV has the step's name, the channel, and its arguments in MessagePack.
-- A step of a group has the group in place of the channel, and its arguments one by one.
-- docs/drivers/redis.md describes the keys.
--
-- A message is known by its ticket: 100 less its priority, then a rising number, so that tickets
-- sort in the order of delivery. Its body is written once; only the ticket moves.
-- Redis undoes nothing when a script fails, so a ticket enters its new place before it leaves.

local VERSION = '1'
local TICKET, TICKET_LENGTH = '%03d%016d', 19
local MOST_MOVED = 1000 -- to ready in one call, which keeps other clients waiting

local call, channel = redis.call, ARGV[2]
local meta, channels, inbox, ready, delayed, leased, failed, failed_ids, messages, attempts, errors,
  retried = unpack(KEYS)
local TYPES = {
  'hash', 'set', 'list', 'zset', 'zset', 'zset', 'zset', 'zset', 'hash', 'hash', 'hash', 'hash',
}
local group = #KEYS == 3 and KEYS[3] -- its one key stands in place of a channel's ten
if group then TYPES[3] = 'hash' end

for position, key in ipairs(KEYS) do
  local found = call('TYPE', key).ok
  if found ~= 'none' and found ~= TYPES[position] then
    return redis.error_reply(
      'MISFIT the Redis key ' .. key .. ' is a ' .. found .. ', where a queue keeps a '
        .. TYPES[position] .. '; rename that key, or use another database')
  end
end
if (call('HGET', meta, 'version') or VERSION) ~= VERSION then
  return redis.error_reply(
    'MISFIT this Redis database has queues in a newer format than version ' .. VERSION
      .. '; upgrade batchsender')
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- A full server refuses a script only at its first write, and only if that may add data. After
-- this one, which removes nothing, workers can still drain it.
local function go_on_even_if_full()
  call('SREM', channels, '')
end

local function call_with(command, key, values)
  return #values > 0 and call(command, key, unpack(values)) or {}
end

local function append(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

local function ticket_of(member)
  return string.sub(member, 1, TICKET_LENGTH)
end

-- The number before the first of `count` new ones. They follow the clock, so that the ids of bare
-- messages do not repeat after the database is emptied.
local function reserve_numbers(count)
  local last = math.max(tonumber(call('HGET', meta, 'sequence') or 0), clock[1] * 1e6 + clock[2])
  call('HSET', meta, 'version', VERSION, 'sequence', string.format('%d', last + count))
  call('SADD', channels, channel)
  return last
end

local function write_history(ticket, count, last_error)
  call('HSET', attempts, ticket, count)
  if last_error then
    call('HSET', errors, ticket, last_error)
  else
    call('HDEL', errors, ticket)
  end
end

local function place(ticket, delay, failed_id)
  if failed_id then
    call('ZADD', failed, now, ticket .. failed_id)
    call('ZADD', failed_ids, 0, redis.sha1hex(failed_id) .. ticket)
  elseif delay > 0 then
    call('ZADD', delayed, now + delay, ticket)
  else
    call('ZADD', ready, 0, ticket)
  end
end

local function leave_failed(ticket, id)
  call('ZREM', failed, ticket .. id)
  call('ZREM', failed_ids, redis.sha1hex(id) .. ticket)
end

local function delete(tickets)
  for _, hash in ipairs({ messages, attempts, errors, retried }) do
    call_with('HDEL', hash, tickets)
  end
  if call('EXISTS', inbox, ready, delayed, leased, failed) == 0 then
    call('SREM', channels, channel)
  end
end

local function stored_body(ticket)
  return call('HGET', messages, ticket)
end

-- A row for each of the first tickets that fill `room` bytes, and their bodies end to end.
local function read(tickets, room, body_of)
  local counts = call_with('HMGET', attempts, tickets)
  local last_errors = call_with('HMGET', errors, tickets)
  local retries = call_with('HMGET', retried, tickets)
  local rows, bodies = {}, {}
  for at, ticket in ipairs(tickets) do
    local body, count = body_of(ticket, at), tonumber(counts[at] or 0)
    rows[at] = { ticket, body and #body, count, last_errors[at], retries[at] == '1' }
    bodies[at] = body or ''
    room = room - #bodies[at]
    if room <= 0 then break end
  end
  return rows, table.concat(bodies)
end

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

local function make_ready(source, last_error)
  local members = call('ZRANGEBYSCORE', source, '-inf', now, 'LIMIT', 0, MOST_MOVED)
  for _, member in ipairs(members) do
    place(ticket_of(member), 0)
    if last_error then call('HSET', errors, ticket_of(member), last_error) end
  end
  call_with('ZREM', source, members)
end

local steps = {}

function steps.put(rows)
  local last = reserve_numbers(#rows)
  for at, row in ipairs(rows) do
    local body, priority, delay, count, last_error, failed_id = unpack(row, 1, 6)
    local ticket = string.format(TICKET, 100 - priority, last + at)
    call('HSET', messages, ticket, body)
    if count > 0 or last_error then write_history(ticket, count, last_error) end
    place(ticket, delay, failed_id)
  end
end

-- A receipt is the ticket with its lease's token, so a stale one matches nothing in `leased`.
function steps.lease(count, room, seconds, token, abandoned)
  go_on_even_if_full()
  make_ready(leased, abandoned)
  make_ready(delayed)
  adopt_bare_messages(count, room)
  local rows, bodies = read(call('ZRANGE', ready, 0, count - 1), room, stored_body)
  local counts, leases, ends_at = {}, {}, tostring(now + seconds)
  for _, row in ipairs(rows) do
    row[3] = row[3] + 1
    append(counts, row[1], string.format('%d', row[3]))
    append(leases, ends_at, row[1] .. token)
  end
  call_with('HSET', attempts, counts)
  call_with('ZADD', leased, leases)
  if #rows > 0 then call('ZREMRANGEBYRANK', ready, 0, #rows - 1) end
  return { cmsgpack.pack(rows), bodies }
end

function steps.extend(receipts, seconds)
  go_on_even_if_full()
  for _, receipt in ipairs(receipts) do
    local ends_at = call('ZSCORE', leased, receipt)
    if ends_at then call('ZADD', leased, math.max(tonumber(ends_at), now + seconds), receipt) end
  end
end

function steps.acknowledge(receipts)
  local tickets = {}
  for _, receipt in ipairs(receipts) do
    if call('ZREM', leased, receipt) == 1 then tickets[#tickets + 1] = ticket_of(receipt) end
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

function steps.channels()
  return call('SMEMBERS', channels)
end

-- Each state as runs of { key, first position, length }. A lease that has ended counts as pending.
local function runs_by_state()
  local ended = call('ZCOUNT', leased, '-inf', now)
  return {
    pending = {
      { leased, 0, ended },
      { ready, 0, call('ZCARD', ready) },
      { inbox, 0, call('LLEN', inbox) },
      { delayed, 0, call('ZCARD', delayed) },
    },
    in_progress = { { leased, ended, call('ZCARD', leased) - ended } },
    failed = { { failed, 0, call('ZCARD', failed) } },
  }
end

function steps.length()
  local runs, lengths = runs_by_state(), { 0, 0, 0 }
  for at, state in ipairs({ 'pending', 'in_progress', 'failed' }) do
    for _, run in ipairs(runs[state]) do lengths[at] = lengths[at] + run[3] end
  end
  return lengths
end

local function read_run(key, first, last, room)
  local tickets = {}
  if key == inbox then -- which have no ticket yet
    for position = first, last do tickets[#tickets + 1] = 'inbox-' .. position end
    return read(tickets, room, function(_, at) return call('LINDEX', inbox, first + at - 1) end)
  end
  for at, member in ipairs(call('ZRANGE', key, first, last)) do tickets[at] = ticket_of(member) end
  local rows, bodies = read(tickets, room, stored_body)
  for _, row in ipairs(key == delayed and rows or {}) do
    row[6] = tonumber(call('ZSCORE', delayed, row[1]))
  end
  return rows, bodies
end

-- It stops at the end of a run, and the caller asks for more.
function steps.peek(state, start, count, room)
  for _, run in ipairs(runs_by_state()[state]) do
    local key, first, length = unpack(run)
    if start < length then
      local stop = math.min(start + count, length)
      local rows, bodies = read_run(key, first + start, first + stop - 1, room)
      return { cmsgpack.pack(rows), bodies }
    end
    start = start - length
  end
  return { cmsgpack.pack({}), '' }
end

-- Up to `limit` of { ticket, id }. An id is there twice if its message was stored twice.
local function find_failed(limit, ids)
  local found, seen = {}, {}
  for at, member in ipairs(ids and {} or call('ZRANGE', failed, 0, limit - 1)) do
    found[at] = { ticket_of(member), string.sub(member, TICKET_LENGTH + 1) }
  end
  for _, id in ipairs(ids or {}) do
    local digest = redis.sha1hex(id)
    local from, to = '[' .. digest, '(' .. digest .. '~'
    for _, entry in ipairs(seen[id] and {} or call('ZRANGEBYLEX', failed_ids, from, to)) do
      if #found < limit then found[#found + 1] = { string.sub(entry, -TICKET_LENGTH), id } end
    end
    seen[id] = true
  end
  return found
end

function steps.retry(limit, wanted)
  go_on_even_if_full()
  local ids = {}
  for at, each in ipairs(find_failed(limit, wanted)) do
    local ticket, id = unpack(each)
    call('HDEL', attempts, ticket)
    call('HSET', retried, ticket, '1')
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

function steps.get_mark(name)
  return call('HGET', meta, 'mark:' .. name)
end

local arguments = group and { unpack(ARGV, 3) } or cmsgpack.unpack(ARGV[3])
return steps[ARGV[1]](unpack(arguments))
