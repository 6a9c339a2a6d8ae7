-- The operations of `Storage`. Each is atomic and takes one round trip, however long the conversation is.
-- KEYS[1] is the prefix of one API key's data. ARGV is the operation, the seconds to keep a response, and its arguments.
local prefix, kept_seconds = KEYS[1], ARGV[2]

-- A response expires by itself. These outlive it, until a later `put` forgets it.
local entries = prefix .. "entries" -- a hash from id to "SIZE USER"
local by_use = prefix .. "by-use" -- ids, the least recently used first
local held = prefix .. "held" -- users, by their bytes
local counters = prefix .. "counters" -- a hash of `bytes` and `uses`

local function response_of(id) return prefix .. "response:" .. id end
local function by_use_of(user) return prefix .. "by-use:" .. user end

local function entry_of(id)
  local size, user = string.match(redis.call("HGET", entries, id) or "", "^(%d+) (.*)$")
  return tonumber(size), user
end

-- Starts a response's hour again. Returns whether it is stored.
local function use(id)
  local size, user = entry_of(id)
  if not size or redis.call("EXPIRE", response_of(id), kept_seconds) == 0 then return false end
  local order = redis.call("HINCRBY", counters, "uses", 1)
  redis.call("ZADD", by_use, order, id)
  redis.call("ZADD", by_use_of(user), order, id)
  redis.call("EXPIRE", by_use_of(user), kept_seconds)
  return true
end

local function forget(id)
  local size, user = entry_of(id)
  redis.call("ZREM", by_use, id)
  if size then
    redis.call("HDEL", entries, id)
    redis.call("ZREM", by_use_of(user), id)
    redis.call("HINCRBY", counters, "bytes", -size)
    if tonumber(redis.call("ZINCRBY", held, -size, user)) <= 0 then redis.call("ZREM", held, user) end
  end
  return redis.call("DEL", response_of(id))
end

-- Forgets the oldest response if it has expired. Returns whether it had.
local function forget_expired()
  local id = redis.call("ZRANGE", by_use, 0, 0)[1]
  if not id or redis.call("EXISTS", response_of(id)) == 1 then return false end
  forget(id)
  return true
end

-- Returns false if there is nothing to evict, as after Redis has itself evicted a part of the index.
local function evict()
  local user = redis.call("ZRANGE", held, -1, -1)[1]
  local id = user and redis.call("ZPOPMIN", by_use_of(user))[1] or redis.call("ZRANGE", by_use, 0, 0)[1]
  if not id then return false end
  forget(id)
  return true
end

local operations = {}

function operations.put()
  local id, user, size, quota = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
  -- Redis checks its memory only at a script's first write, so that must be this one.
  redis.call("HSET", response_of(id), unpack(ARGV, 7))
  if redis.call("HSETNX", entries, id, size .. " " .. user) == 1 then -- or this call is a retry
    redis.call("HINCRBY", counters, "bytes", size)
    redis.call("ZINCRBY", held, size, user)
  end
  use(id)
  for _ = 1, 100 do -- not all at once, since every other client waits
    if not forget_expired() then break end
  end
  while tonumber(redis.call("HGET", counters, "bytes") or 0) > quota do
    if not (forget_expired() or evict()) then break end
  end
  return redis.call("EXISTS", response_of(id))
end

local function for_each_id(first, read)
  local found = {}
  for index = first, #ARGV do
    found[#found + 1] = use(ARGV[index]) and read(response_of(ARGV[index]))
  end
  return found
end

function operations.sizes()
  return for_each_id(3, function(response)
    local whole = redis.call("HMGET", response, "whole_size", "whole_values")
    return { whole[1], whole[2], redis.call("HSTRLEN", response, "output") }
  end)
end

function operations.read()
  return for_each_id(4, function(response) return redis.call("HGET", response, ARGV[3]) end)
end

function operations.turns()
  local turns, id = {}, ARGV[3]
  while id ~= "" and use(id) do
    local turn = redis.call("HMGET", response_of(id), "previous_id", "input", "output")
    turns[#turns + 1] = { id, unpack(turn) }
    id = turn[1]
  end
  return turns
end

function operations.remove() return forget(ARGV[3]) end

local result = operations[ARGV[1]]()
for _, index in ipairs({ entries, by_use, held, counters }) do
  redis.call("EXPIRE", index, kept_seconds)
end
return result
