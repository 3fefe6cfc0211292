-- Every operation of the Redis store. Lines come and go as one string, a newline after each,
-- which keeps a million of them clear of the limits on arguments and replies.
local prefix, operation = ARGV[1], ARGV[2]
local call = redis.call
local FORMAT, BATCH, EXPIRIES_AT_ONCE = "1", 1000, 5000
-- A ticket identifies a waiting client. A live waiter renews it far more often than this.
local TICKET_LIFETIME_MS = 60000

local format = call("GET", prefix .. "format")
if format and format ~= FORMAT then
  return redis.error_reply("LQFORMAT the keys under " .. prefix .. " are of format " .. format ..
    ", and this lq reads " .. FORMAT)
end

local clock = call("TIME")
local now = clock[1] * 1000 + clock[2] / 1000
local names, leases = prefix .. "queues", prefix .. "leases"

local function queue_key(name) return prefix .. "queue:" .. name end
local function states_key(name) return prefix .. "marks:" .. name end
local function lease_member(name, line) return name .. "\n" .. line end

local function split(text)
  local lines, count = {}, 0
  for line in string.gmatch(text, "[^\n]+") do
    count = count + 1
    lines[count] = line
  end
  return lines
end

local function join(lines)
  return table.concat(lines, "\n")
end

-- Wakes the waiter with this ticket, "SERVER NUMBER". Returns false if its server is gone.
local function notify(ticket)
  return call("PUBLISH", prefix .. "wake:" .. string.match(ticket, "%S+"), ticket) > 0
end

-- Wakes the queue's longest waiter, which in turn wakes the next if it leaves any lines.
local function wake_next(name)
  if call("EXISTS", queue_key(name)) == 0 then return end
  repeat
    local ticket = call("ZPOPMIN", prefix .. "waiters:" .. name)[1]
  until not ticket or notify(ticket)
end

local function on_growth(name)
  wake_next(name)
  -- Wake every client that waits for particular lines, as any of them may want the new ones.
  for _, ticket in ipairs(call("ZRANGE", prefix .. "watchers:" .. name, 0, -1)) do notify(ticket) end
end

-- Reserves `count` positions and returns the one before the first. Call it before other writes, so
-- that Redis, if it is out of memory, refuses the script before anything changes.
local function reserve(count)
  local last = call("INCRBY", prefix .. "position", count)
  if not format then format = call("SET", prefix .. "format", FORMAT) end
  return last - count
end

local function add(name, lines, position)
  if #lines == 0 then return 0 end
  position = position or reserve(#lines)
  local added = 0
  for first = 1, #lines, BATCH do
    local pairs = {}
    for i = first, math.min(first + BATCH - 1, #lines) do
      pairs[#pairs + 1] = string.format("%d", position + i)
      pairs[#pairs + 1] = lines[i]
    end
    added = added + call("ZADD", queue_key(name), "NX", unpack(pairs))
  end
  call("SADD", names, name)
  return added
end

local function present(name, among, most)
  local found = {}
  for _, line in ipairs(split(among)) do
    if #found == most then break end
    if call("ZSCORE", queue_key(name), line) then found[#found + 1] = line end
  end
  return found
end

-- Returns {expiries, source, tries, dead} for a leased line, and {expiries} for any other.
local function lease_state(name, line)
  local packed = call("HGET", states_key(name), line)
  return packed and cmsgpack.unpack(packed) or {0}
end

-- Equal deadlines would expire in alphabetical order, so each is a tick after the one before.
local TICK_MS, ticks = 1 / 2048, 0

local function set_deadline(name, line, milliseconds)
  local deadline = now + milliseconds + ticks * TICK_MS
  ticks = ticks + 1
  local first = call("ZRANGE", leases, 0, 0, "WITHSCORES")[2]
  -- When out of memory, Redis refuses a script only if its first write adds data. Removing first
  -- lets a renewal succeed even then.
  call("ZREM", leases, lease_member(name, line))
  call("ZADD", leases, deadline, lease_member(name, line))
  if not first or deadline < tonumber(first) then
    call("PUBLISH", prefix .. "wake:all", "lease")
  end
end

-- Removes lines, which must all be in the queue, and returns their lease states.
local function remove(name, lines)
  local states = {}
  local has_states = call("EXISTS", states_key(name)) == 1
  for first = 1, #lines, BATCH do
    call("ZREM", queue_key(name), unpack(lines, first, math.min(first + BATCH - 1, #lines)))
  end
  for _, line in ipairs(has_states and lines or {}) do
    states[line] = lease_state(name, line)
    call("HDEL", states_key(name), line)
    call("ZREM", leases, lease_member(name, line))
  end
  if #lines > 0 and call("EXISTS", queue_key(name)) == 0 then call("SREM", names, name) end
  return states
end

local function drop(name)
  local size = call("ZCARD", queue_key(name))
  for _, line in ipairs(call("HKEYS", states_key(name))) do
    call("ZREM", leases, lease_member(name, line))
  end
  call("UNLINK", queue_key(name), states_key(name))
  call("SREM", names, name)
  return size
end

-- Ends overdue leases. Every operation runs this first, so expiry depends on no one server.
local function expire()
  local grown = {}
  for _, member in ipairs(call("ZRANGEBYSCORE", leases, 0, now, "LIMIT", 0, EXPIRIES_AT_ONCE)) do
    local name, line = string.match(member, "^([^\n]*)\n(.*)$")
    call("ZREM", leases, member)
    local expiries, source, tries, dead = unpack(lease_state(name, line))
    if source then
      remove(name, {line})
      local is_dead = tries > 0 and expiries + 1 >= tries
      local destination = is_dead and dead or source
      add(destination, {line})
      if not is_dead and not lease_state(destination, line)[2] then
        call("HSET", states_key(destination), line, cmsgpack.pack({expiries + 1}))
      end
      grown[destination] = true
    end
  end
  for name in pairs(grown) do on_growth(name) end
end

-- Where lines are optional, "" is all of them. A list starts with a newline and has no repeats.
local operations = {}

function operations.next_expiry()
  local deadline = call("ZRANGE", leases, 0, 0, "WITHSCORES")[2]
  return deadline and math.max(math.ceil(deadline - now), 0) or -1
end

function operations.sizes()
  local sizes = {}
  for i, name in ipairs(call("SMEMBERS", names)) do
    sizes[i] = {name, call("ZCARD", queue_key(name))}
  end
  return sizes
end

function operations.clear()
  local removed = 0
  for _, name in ipairs(call("SMEMBERS", names)) do removed = removed + drop(name) end
  return removed
end

function operations.lines(name, among)
  return join(among == "" and call("ZRANGE", queue_key(name), 0, -1) or present(name, among))
end

function operations.add(name, text)
  local added = add(name, split(text))
  if added > 0 then on_growth(name) end
  return added
end

function operations.replace(name, text)
  local lines = split(text)
  local position = #lines > 0 and reserve(#lines)
  drop(name)
  add(name, lines, position)
  on_growth(name)
  return #lines
end

function operations.remove(name, among)
  if among == "" then return drop(name) end
  local lines = present(name, among)
  remove(name, lines)
  return #lines
end

function operations.touch(name, text, milliseconds)
  local renewed = {}
  for _, line in ipairs(split(text)) do
    if lease_state(name, line)[2] then
      set_deadline(name, line, milliseconds)
      renewed[#renewed + 1] = line
    end
  end
  return join(renewed)
end

local function tickets_key(name, among)
  return prefix .. (among == "" and "waiters:" or "watchers:") .. name
end

-- Returns the lines taken. If there are none and a ticket is given, registers it as a waiter and
-- returns its time of arrival in microseconds.
function operations.take(source, among, target, most, milliseconds, tries, dead, ticket, arrival)
  local lines
  if among == "" then
    lines = call("ZRANGE", queue_key(source), 0, (tonumber(most) or 1) - 1)
  else
    lines = present(source, among, tonumber(most))
  end
  if #lines == 0 and ticket ~= "" then
    arrival = tonumber(arrival) or clock[1] * 1000000 + clock[2]
    call("ZADD", tickets_key(source, among), arrival, ticket)
    call("PEXPIRE", tickets_key(source, among), TICKET_LIFETIME_MS)
    return arrival
  end
  local states = remove(source, lines)
  if target ~= "" and #lines > 0 then
    add(target, lines)
    for _, line in ipairs(milliseconds ~= "" and lines or {}) do
      -- Taking a leased line acknowledges it, which resets its count of expiries.
      local old = states[line] or {0}
      local state = {old[2] and 0 or old[1], source, tonumber(tries), dead}
      call("HSET", states_key(target), line, cmsgpack.pack(state))
      set_deadline(target, line, milliseconds)
    end
    on_growth(target)
  end
  if ticket ~= "" then operations.leave(source, among, ticket) end
  return join(lines)
end

function operations.leave(name, among, ticket)
  call("ZREM", tickets_key(name, among), ticket)
  wake_next(name)
  return 0
end

expire()
return operations[operation](unpack(ARGV, 3))
