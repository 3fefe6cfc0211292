-- The first of the files that make up the Redis store's script. client.py joins them in this order,
-- and each sees the locals of those before it: writes, history, waiters, queues, store.
--
-- Redis cannot roll a script back. So an operation only reads, and plans its writes. Each write is
-- checked as it is planned, and `commit` then runs them all. Reads do not see planned writes.

-- The arguments: the prefix of every key, the name for an era if this run begins one, how many
-- clients share the run, and the operation. The request's names and values follow in turn.
local prefix, new_era, callers, operation = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local call = redis.call
local BATCH = 1000

local KEY_TYPES = {
  ZADD = "zset", ZREM = "zset", HSET = "hash", HDEL = "hash", SADD = "set", SREM = "set",
  INCRBY = "string",
}
local planned, checked, has_written = {}, {}, false
-- Whether a line has joined or left a queue.
local has_changed_queue, QUEUE_KEY = false, prefix .. "queue:"

local function refuse(reason)
  error(redis.error_reply("LQREFUSED " .. reason))
end

-- Refuses a write that would fail for the ACL, or for the type of its key.
local function check(command, key, ...)
  -- Redis 6 cannot tell what its ACL allows.
  if redis.acl_check_cmd and not redis.acl_check_cmd(command, key, ...) then
    refuse("its ACL denies us " .. command .. " on " .. key)
  end
  local expected = KEY_TYPES[command]
  local found = expected and call("TYPE", key).ok
  if found ~= expected and found ~= "none" then
    refuse(key .. " is a " .. found .. ", not a " .. expected)
  end
  checked[command .. key] = true
end

-- Out of memory, Redis refuses a script only at its first write, and only if that one adds data. So
-- plan an addition first where it should be refused, and a removal first where work should go on.
local function write(command, key, ...)
  if not checked[command .. key] then check(command, key, ...) end
  planned[#planned + 1] = {command, key, ...}
end

local function commit()
  for _, command in ipairs(planned) do
    local count = call(unpack(command))
    if count ~= 0 and string.sub(command[2], 1, #QUEUE_KEY) == QUEUE_KEY then
      has_changed_queue = true
    end
    has_written = true
  end
  planned = {}
end

local clock = call("TIME")
-- In milliseconds, by the clock of Redis, so that the servers' clocks need not agree.
local now = clock[1] * 1000 + clock[2] / 1000

local function key_of(kind, name) return prefix .. kind .. ":" .. name end
