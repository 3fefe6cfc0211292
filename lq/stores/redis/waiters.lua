-- Waiting clients, and waking them. A ticket, "SERVER NUMBER", identifies a waiter.
-- Wake-ups follow the commit and ignore errors: a waiter that misses one finds out when it renews.

-- A live server renews its tickets far more often than this.
local TICKET_LIFETIME_MS = 60000

-- What the planned writes call for: the queues whose waiters to wake, and whether to tell the
-- servers of a new earliest deadline.
local to_wake, has_earlier_deadline = {}, false

local function tickets_key(name, among)
  return key_of(among and "watchers" or "waiters", name)
end

-- Returns false if the ticket's server is gone, or cannot be told.
local function notify(ticket)
  local heard = redis.pcall("PUBLISH", key_of("wake", string.match(ticket, "%S+")), ticket)
  return type(heard) == "number" and heard > 0
end

-- Wakes the queue's longest waiter, or the next after the one that arrived at `arrival`. That one
-- in turn wakes another if it leaves any lines.
local function wake_next(name, arrival)
  if call("EXISTS", key_of("queue", name)) == 0 then return end
  local key, after = key_of("waiters", name), arrival and string.format("(%d", arrival) or "-inf"
  repeat
    local ticket = call("ZRANGEBYSCORE", key, after, "+inf", "LIMIT", 0, 1)[1]
    if ticket then call("ZREM", key, ticket) end
  until not ticket or notify(ticket)
end

-- Wakes every client that waits for particular lines, as any of them may want the new ones.
local function wake_watchers(name)
  for _, ticket in ipairs(call("ZRANGE", key_of("watchers", name), 0, -1)) do notify(ticket) end
end

local function send_wake_ups()
  for name in pairs(to_wake) do
    pcall(wake_next, name)
    pcall(wake_watchers, name)
  end
  if has_earlier_deadline then redis.pcall("PUBLISH", key_of("wake", "all"), "lease") end
  to_wake, has_earlier_deadline = {}, false
end

-- Lists a waiter, and returns its time of arrival in microseconds. `blocker` is the queue whose
-- leases hold it up, if any.
local function enlist(name, request, blocker)
  local arrival = tonumber(request.arrival) or clock[1] * 1000000 + clock[2]
  -- Removing first lets a worker wait, and so drain its queue, when Redis is out of memory.
  write("ZREM", tickets_key(name, request.among), request.ticket)
  write("ZADD", tickets_key(name, request.among), arrival, request.ticket)
  write("PEXPIRE", tickets_key(name, request.among), TICKET_LIFETIME_MS)
  if blocker then
    write("SADD", key_of("blocked", blocker), name)
    write("PEXPIRE", key_of("blocked", blocker), TICKET_LIFETIME_MS)
  end
  commit()
  -- Those behind may be able to take what this waiter cannot.
  if not request.among then pcall(wake_next, name, arrival) end
  return arrival
end

-- Takes the request's waiter, if it has one, off its list.
local function leave(name, request)
  if not request.ticket then return end
  redis.pcall("ZREM", tickets_key(name, request.among), request.ticket)
  pcall(wake_next, name)
end

local function on_lease_end(name, line)
  for _, source in ipairs(call("SMEMBERS", key_of("blocked", name))) do
    if call("ZSCORE", key_of("queue", source), line) then to_wake[source] = true end
  end
end
