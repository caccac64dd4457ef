-- The steps that count, show and search for messages. It follows moving.lua.

local SEARCHED = 250 -- messages in one call, roughly
local GLANCED = 50 -- channels whose keys are looked for in one command

function steps.exists()
  return call('EXISTS', meta, channels)
end

function steps.get_mark(name)
  return call('HGET', meta, 'mark:' .. name)
end

function steps.channels()
  return table.concat(call('SMEMBERS', channels), '\0')
end

local function has_ended_member(key)
  return redis.pcall('ZCOUNT', key, '-inf', now) ~= 0 -- The lease will report a wrong type.
end

local function is_there(key)
  return call('EXISTS', key) == 1
end

-- The keys are not in KEYS, where the client would spend milliseconds on them. They all have the
-- hash tag of `meta`, so they are on this server.
function steps.glance(names)
  create()
  local namespace, found, is_found = string.match(meta, '^.*:'), {}, {}
  local function look_at(kind, is_due)
    local prefix, keys = namespace .. kind .. ':', {}
    for at = 1, #names do keys[at] = prefix .. names[at] end
    for first = 1, #keys, GLANCED do
      local last = math.min(first + GLANCED - 1, #keys)
      if call('EXISTS', unpack(keys, first, last)) > 0 then
        for at = first, last do
          if not is_found[at] and is_due(keys[at]) then
            found[#found + 1], is_found[at] = names[at], true
          end
        end
      end
    end
  end
  look_at('ready', is_there)
  look_at('inbox', is_there)
  look_at('delayed', has_ended_member)
  look_at('leased', has_ended_member)
  return table.concat(found, '\0')
end

-- How many seconds the next message has waited. One in the inbox has no time, and counts as new.
function steps.waited()
  local next_ticket, since = call('ZRANGE', ready, 0, 0)[1], nil
  if next_ticket then
    local stored_at = number_in(string.sub(next_ticket, 4), 1e16) / 1e6
    since = math.max(stored_at, number_in(call('HGET', due, next_ticket), now))
  end
  for _, key in ipairs({ delayed, leased }) do
    local member, at = unpack(call('ZRANGEBYSCORE', key, '-inf', now, 'WITHSCORES', 'LIMIT', 0, 1))
    if member and (not next_ticket or member < next_ticket) then
      next_ticket, since = member, number_in(at, now)
    end
  end
  since = since or is_there(inbox) and now
  return since and tostring(math.max(now - since, 0))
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

-- A message in the inbox has no ticket yet. Its position changes, so its bytes give it a name.
local function stand_in_ticket(body)
  return 'inbox-' .. string.sub(redis.sha1hex(body), 1, 16)
end

-- A row also gets the time at which a delayed message is due, or a failed one was set aside.
local function show(key, members, room, body_of)
  local tickets = {}
  for at, member in ipairs(members) do tickets[at] = key == inbox and member or ticket_of(member) end
  local rows, texts = read(tickets, room, body_of)
  for at, row in ipairs((key == delayed or key == failed) and rows or {}) do
    local moment = number_in(call('ZSCORE', key, members[at]), 1e10)
    row[6], row[7] = key == delayed and moment or 0, key == failed and moment or 0
  end
  return { cmsgpack.pack(rows), texts }
end

local function show_run(key, first, last, room)
  if key ~= inbox then return show(key, call('ZRANGE', key, first, last), room, stored_body) end
  local tickets, bodies, size = {}, {}, 0
  for at = 1, last - first + 1 do
    bodies[at] = call('LINDEX', inbox, first + at - 1)
    tickets[at], size = stand_in_ticket(bodies[at]), size + #bodies[at]
    if size >= room then break end
  end
  return show(key, tickets, room, function(_, at) return bodies[at] end)
end

-- It stops at the end of a run, and the caller asks for more.
function steps.peek(state, start, count, room)
  for _, run in ipairs(runs_by_state()[state]) do
    local key, first, length = unpack(run)
    if start < length then
      return show_run(key, first + start, first + math.min(start + count, length) - 1, room)
    end
    start = start - length
  end
  return { cmsgpack.pack({}), '' }
end

-- From the tail, since workers take from the head. The cursor is a position from there.
local function search_inbox(id, cursor)
  local first = math.max(cursor, 1)
  for position = first, first + SEARCHED - 1 do
    local body = call('LINDEX', inbox, -position)
    if not body then return '0', {} end
    -- A deletion shifts the rest, so the next page begins at this same position.
    if has_id(stand_in_ticket(body), body, id) then return tostring(position), { body } end
  end
  return tostring(first + SEARCHED), {}
end

local function search_sorted_set(key, state, id, cursor)
  local next_cursor, page = unpack(call('ZSCAN', key, cursor, 'COUNT', SEARCHED))
  local found = {}
  for at = 1, #page, 2 do
    local ticket = ticket_of(page[at])
    local is_in_state = key ~= leased or (tonumber(page[at + 1]) <= now) == (state == 'pending')
    if is_in_state and has_id(ticket, stored_body(ticket), id) then found[#found + 1] = page[at] end
  end
  return next_cursor, found
end

local SEARCHABLE = {
  inbox = inbox, delayed = delayed, leased = leased, ready = ready, failed = failed,
}

-- The next cursor, which is '0' at the end, and the members of one page of `key` that have that id.
local function search(key, state, id, cursor)
  if key == inbox then return search_inbox(id, tonumber(cursor)) end
  if key ~= failed then return search_sorted_set(key, state, id, cursor) end
  local found = {}
  for at, each in ipairs(find_failed(math.huge, { id })) do found[at] = each[1] .. id end
  return '0', found
end

function steps.find(state, name, id, cursor)
  local key = SEARCHABLE[name]
  local next_cursor, found = search(key, state, id, cursor)
  local member = found[1]
  if not member then return { next_cursor, false } end
  if key ~= inbox then return { '0', show(key, { member }, 1, stored_body) } end
  return { '0', show(key, { stand_in_ticket(member) }, 1, function() return member end) }
end

function steps.delete(state, name, id, cursor)
  local key, count = SEARCHABLE[name], 0
  local next_cursor, found = search(key, state, id, cursor)
  for _, member in ipairs(found) do
    if key == inbox then
      count = count + call('LREM', inbox, 0, member)
      delete({})
    else
      count = count + call('ZREM', key, member)
      leave_failed(ticket_of(member), id)
      delete({ ticket_of(member) })
    end
  end
  return { next_cursor, count }
end
