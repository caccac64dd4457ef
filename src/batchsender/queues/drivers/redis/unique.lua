-- The steps for unique and recurring jobs. It follows moving.lua.
--
-- A unique key points at the last message that was stored under it. That may be in any channel, so
-- the keys here are not in KEYS. They all have the hash tag of `meta`, so they are on this server.

local function key_named(name)
  return string.match(meta, '^.*:') .. name
end

local function key_of(pointer, kind)
  return key_named(kind .. ':' .. pointer.channel)
end

local function is_stored(pointer)
  return call('HEXISTS', key_of(pointer, 'messages'), pointer.ticket) == 1
end

-- Expiry follows the client's clock, as it does when a message is leased.
local function holds_its_key(pointer, clients_time)
  local ticket = pointer.ticket
  if not is_stored(pointer) or call('ZSCORE', key_of(pointer, 'failed'), ticket .. pointer.id) then
    return false
  end
  local has_expired = pointer.expires_at and pointer.expires_at <= clients_time
    and call('HEXISTS', key_of(pointer, 'retried'), ticket) == 0
  local is_waiting = call('ZSCORE', key_of(pointer, 'ready'), ticket)
    or call('ZSCORE', key_of(pointer, 'delayed'), ticket)
  return not (has_expired and is_waiting)
end

local function put_unless_held(entry, clients_time)
  local row, id, key, expires_at = unpack(entry, 1, 4)
  local found = key and call('HGET', key_named('unique'), key)
  local last = found and cmsgpack.unpack(found)
  if last and (last.id == id or holds_its_key(last, clients_time)) then return last.id end
  local ticket = store(row, reserve_numbers(1) + 1)
  if key then
    call('HSET', key_named('unique'), key, cmsgpack.pack({
      channel = channel, ticket = ticket, id = id, expires_at = expires_at, stored_at = now,
    }))
  end
  return id
end

-- The mark changes last, so that a server which refuses the messages keeps the old one.
function steps.put_once(entries, clients_time, change)
  local mark = change and 'mark:' .. change[1]
  if mark and call('HGET', meta, mark) ~= (change[2] or false) then return false end
  local ids = {}
  for at, entry in ipairs(entries) do ids[at] = put_unless_held(entry, clients_time) end
  if mark then call('HSET', meta, 'version', VERSION, mark, change[3]) end
  return ids
end

function steps.sweep_keys(cursor, count, age)
  local next_cursor, page = unpack(call('HSCAN', key_named('unique'), cursor, 'COUNT', count))
  local removed = 0
  for at = 1, #page, 2 do
    local pointer = cmsgpack.unpack(page[at + 1])
    if pointer.stored_at <= now - age and not is_stored(pointer) then
      removed = removed + call('HDEL', key_named('unique'), page[at])
    end
  end
  return { next_cursor, removed }
end
