-- The keys of a queue, and what all steps share. With the other .lua files it is one script.
-- ARGV has the step's name, the channel, and its arguments in MessagePack.
-- A step of a group has the group in place of the channel, and its arguments one by one.
-- docs/reference/drivers/redis.md describes the keys.
--
-- A message is known by its ticket: 100 less its priority, then a rising number, so that tickets
-- sort in the order of delivery. Its body is written once; only the ticket moves.
-- Redis undoes nothing when a script fails, so a ticket enters its new place before it leaves.

local VERSION = '1'
local TICKET, TICKET_LENGTH = '%03d%016d', 19
local MOST_ATTEMPTS = 2 ^ 31 - 2

local call, channel = redis.call, ARGV[2]
local meta, channels, inbox, ready, delayed, leased, failed, failed_ids, messages, attempts, errors,
  retried, due = unpack(KEYS)
local TYPES = {
  'hash', 'set', 'list', 'zset', 'zset', 'zset', 'zset', 'zset', 'hash', 'hash', 'hash', 'hash',
  'hash',
}
local group = #KEYS == 3 and KEYS[3] -- its one key stands in place of a channel's eleven
if group then TYPES[3] = 'hash' end

for position, key in ipairs(KEYS) do
  local found = call('TYPE', key).ok
  if found ~= 'none' and found ~= TYPES[position] then
    return redis.error_reply(
      'MISFIT the Redis key ' .. key .. ' is a ' .. found .. ', where a queue keeps a '
        .. TYPES[position] .. '; rename that key, or use another database')
  end
end
local version = call('HGET', meta, 'version')
if (version or VERSION) ~= VERSION then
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

-- What another program wrote may be anything. Zero stands in for all but 0 to `most`.
local function number_in(text, most)
  local number = tonumber(text or 0)
  return number and number >= 0 and number <= most and number or 0
end

-- The number before the first of `count` new ones. They follow the clock, so that the ids of bare
-- messages do not repeat after the database is emptied.
local function reserve_numbers(count)
  local given = number_in(call('HGET', meta, 'sequence'), 2 ^ 52)
  local last = math.max(given, clock[1] * 1e6 + clock[2])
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
  for _, hash in ipairs({ messages, attempts, errors, retried, due }) do
    call_with('HDEL', hash, tickets)
  end
  if call('EXISTS', inbox, ready, delayed, leased, failed) == 0 then
    call('SREM', channels, channel)
    call('DEL', due) -- Older workers leave their entries behind.
  end
end

local function stored_body(ticket)
  return call('HGET', messages, ticket)
end

-- A row for each of the first tickets that fill `room` bytes, and their texts end to end: each
-- one's body and then its last error.
local function read(tickets, room, body_of)
  local counts = call_with('HMGET', attempts, tickets)
  local last_errors = call_with('HMGET', errors, tickets)
  local retries = call_with('HMGET', retried, tickets)
  local rows, texts = {}, {}
  for at, ticket in ipairs(tickets) do
    local body, last_error = body_of(ticket, at), last_errors[at]
    local count = counts[at] and math.floor(number_in(counts[at], MOST_ATTEMPTS)) or 0
    rows[at] = { ticket, body and #body, count, last_error and #last_error, retries[at] == '1' }
    texts[at] = last_error and (body or '') .. last_error or body or ''
    room = room - #texts[at]
    if room <= 0 then break end
  end
  return rows, table.concat(texts)
end

-- Whether `id` is the one that the driver gives to this message.
local function has_id(ticket, body, id)
  if id == 'redis-' .. ticket then return true end
  if not body or string.sub(body, 1, 15) ~= '{"batchsender":' then return false end
  local plain_id = string.match(body, '^{"batchsender":1,"id":"([^"\\]*)"')
  if plain_id then return plain_id == id end
  local is_json, fields = pcall(cjson.decode, body)
  return is_json and fields.id == id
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

local steps = {}

local function run_step()
  local arguments = group and { unpack(ARGV, 3) } or cmsgpack.unpack(ARGV[3])
  return steps[ARGV[1]](unpack(arguments))
end
