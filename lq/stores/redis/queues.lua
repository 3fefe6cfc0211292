-- Queues, with the leases, delays and reports of their lines. docs/formats.md lists the keys.
-- The rules are those of base.py, which operations.py implements for the other stores.
local FORMAT, EXPIRIES_AT_ONCE = "3", 5000
-- As GRACE in base.py, which has the rules.
local GRACE_SECONDS = 3
local names, leases = prefix .. "queues", prefix .. "leases"
local format = call("GET", prefix .. "format")

local function size_of(name) return call("ZCARD", key_of("queue", name)) end
local function holds(name, line) return call("ZSCORE", key_of("queue", name), line) end
local function lease_member(name, line) return name .. "\n" .. line end

-- Returns a function that looks a line up in a hash, at no cost if there is no such hash.
local function reader(key)
  local exists = call("EXISTS", key) == 1
  return function(line) return exists and call("HGET", key, line) end
end

local function reports_in(name) return reader(key_of("reports", name)) end

local NO_STATE = {expiries = 0}

-- Returns a function that gives a line's state, from the hash marks:NAME. With a lease or a delay
-- it has a `source`, and with a lease a `holder`, which is "" if no token matches. A worker's
-- lease has a `host` and the time when it `started`. Once it has lapsed it has no source or holder,
-- but a `lapsed_holder` and `is_added_again`.
local function states_in(name)
  local read = reader(key_of("marks", name))
  return function(line)
    local packed = read(line)
    if not packed then return NO_STATE end
    local expiries, source, tries, dead, holder, host, started, lapsed_holder, is_added_again =
      unpack(cmsgpack.unpack(packed))
    -- Format 1 had no holders.
    if source and holder == nil then holder = "" end
    return {
      expiries = expiries, source = source, tries = tries, dead = dead, holder = holder,
      host = host, started = started, lapsed_holder = lapsed_holder, is_added_again = is_added_again,
    }
  end
end

-- A state is stored as a list of its fields, in the order in which `states_in` unpacks them. The
-- list ends early, or has false, where a field does not apply. The four kinds of state follow.
local function set_state(name, line, ...)
  write("HSET", key_of("marks", name), line, cmsgpack.pack({...}))
end

local function set_expiries(name, line, expiries) set_state(name, line, expiries) end

local function set_delayed(name, line, expiries, source)
  local tries, dead, holder = 0, "", false
  set_state(name, line, expiries, source, tries, dead, holder)
end

local function set_leased(name, line, expiries, source, lease)
  set_state(name, line, expiries, source, lease.tries, lease.dead, lease.holder, lease.host,
    lease.started)
end

local function set_lapsed(name, line, expiries, lease, is_added_again)
  local source, holder, lapsed_holder = false, false, lease.holder or lease.lapsed_holder
  set_state(name, line, expiries, source, lease.tries, lease.dead, holder, lease.host,
    lease.started, lapsed_holder, is_added_again)
end

-- Reserves `count` positions and returns the last.
local function reserve(count)
  local last = call("GET", prefix .. "position") or "0"
  if not string.match(last, "^%d+$") then refuse(prefix .. "position is not a number") end
  write("INCRBY", prefix .. "position", count)
  if not format then write("SET", prefix .. "format", FORMAT) end
  return last + count
end

-- Adds lines at the end, or in front. `last` is their last position, if they are reserved already.
local function add(name, lines, in_front, last)
  if #lines == 0 then return end
  last = last or reserve(#lines)
  -- Lines in front get negative scores, so that those added later come before those added earlier.
  local before = in_front and -last - 1 or last - #lines
  for first = 1, #lines, BATCH do
    local arguments = {in_front and "CH" or "NX"}
    for i = first, math.min(first + BATCH - 1, #lines) do
      arguments[#arguments + 1] = string.format("%d", before + i)
      arguments[#arguments + 1] = lines[i]
    end
    write("ZADD", key_of("queue", name), unpack(arguments))
  end
  write("SADD", names, name)
  to_wake[name] = true
end

-- Equal deadlines would expire in alphabetical order, so each is a tick after the one before.
local TICK_MS, ticks = 1 / 2048, 0

local function set_deadline(name, line, seconds)
  local deadline = now + seconds * 1000 + ticks * TICK_MS
  if ticks == 0 then
    local first = call("ZRANGE", leases, 0, 0, "WITHSCORES")[2]
    has_earlier_deadline = not first or deadline < tonumber(first)
  end
  ticks = ticks + 1
  write("ZADD", leases, deadline, lease_member(name, line))
end

local function is_delayed(state) return state.source and not state.holder end

-- Delays a line in NAME.delayed, where its state is `state`, unless it is due sooner already.
local function delay(name, line, state, expiries, seconds)
  local place = name .. ".delayed"
  local due = is_delayed(state) and call("ZSCORE", leases, lease_member(place, line))
  if due and tonumber(due) <= now + seconds * 1000 then return end
  if state.holder then pcall(on_lease_end, place, line) end
  set_delayed(place, line, expiries, name)
  set_deadline(place, line, seconds)
end

-- Removes lines, which must all be in the queue.
local function remove(name, lines)
  if #lines == 0 then return end
  local has_reports = call("EXISTS", key_of("reports", name)) == 1
  for first = 1, #lines, BATCH do
    local last = math.min(first + BATCH - 1, #lines)
    write("ZREM", key_of("queue", name), unpack(lines, first, last))
    if has_reports then write("HDEL", key_of("reports", name), unpack(lines, first, last)) end
  end
  local state_of = states_in(name)
  for _, line in ipairs(lines) do
    local state = state_of(line)
    if state ~= NO_STATE then write("HDEL", key_of("marks", name), line) end
    if state.source then write("ZREM", leases, lease_member(name, line)) end
    if state.holder then pcall(on_lease_end, name, line) end
  end
  if size_of(name) == #lines then write("SREM", names, name) end
end

local function drop(name)
  for _, line in ipairs(call("HKEYS", key_of("marks", name))) do
    write("ZREM", leases, lease_member(name, line))
    pcall(on_lease_end, name, line)
  end
  for _, kind in ipairs({"queue", "marks", "reports"}) do write("UNLINK", key_of(kind, name)) end
  write("SREM", names, name)
  return size_of(name)
end

-- If a line in this state is settled by arriving in `target`, returns the other outcome's queue.
local function other_outcome(state, target)
  if not state.holder then return nil end
  local done, failed = state.source .. ".done", state.source .. ".failed"
  if target == done then return failed end
  if target == failed then return done end
  return nil
end

-- Gives a line the report that it brings. Settling it with none clears that of an earlier run.
local function bring_report(name, line, report, is_settled)
  if report and report ~= "" then
    write("HSET", key_of("reports", name), line, report)
  elseif is_settled then
    write("HDEL", key_of("reports", name), line)
  end
end

-- Sends a line back to its source or, if it has used up its tries, to the queue for dead lines.
-- What it then remembers depends on the case:
-- - If it has a lease or a delay there already, that state stays.
-- - A worker's lease is kept as lapsed, so that the worker can reclaim it.
-- - If an earlier lease of the line has lapsed there, the line counts as added again.
-- - Any other line keeps only its count of expiries.
local function end_lease_or_delay(name, line, state)
  local expiries = state.expiries + (state.holder and 1 or 0)
  local is_dead = state.tries > 0 and expiries >= state.tries
  local target = is_dead and state.dead or state.source
  local report = is_dead and string.format('{"expiries":%d}', expiries) or reports_in(name)(line)
  remove(name, {line})
  add(target, {line})
  bring_report(target, line, report)
  local other = other_outcome(state, target)
  if other and other ~= name and holds(other, line) then remove(other, {line}) end
  local there = target == name and NO_STATE or states_in(target)(line)
  if there.source then return end
  if state.host then
    set_lapsed(target, line, is_dead and 0 or expiries, state, holds(target, line) and true)
  elseif there.lapsed_holder then
    set_lapsed(target, line, there.expiries, there, true)
  elseif not is_dead and expiries > 0 then
    set_expiries(target, line, expiries)
  end
end

-- Undoes the expiry of a line whose lease in `running` to `holder` has lapsed, if it is such a one.
local function reclaim(running, line, holder)
  local name = string.match(running, "^(.*)%.running$")
  if not name or holds(running, line) then return end
  local old, expiries, report = states_in(name)(line), nil, nil
  if old.lapsed_holder == holder then
    expiries, report = old.expiries - 1, reports_in(name)(line)
    if old.is_added_again then
      write("HDEL", key_of("marks", name), line)
      write("HDEL", key_of("reports", name), line)
    else
      remove(name, {line})
    end
  else
    old = states_in(name .. ".failed")(line)
    if old.lapsed_holder ~= holder then return end
    expiries = old.tries - 1
    remove(name .. ".failed", {line})
  end
  add(running, {line})
  bring_report(running, line, report)
  old.holder = holder
  set_leased(running, line, expiries, name, old)
  set_deadline(running, line, GRACE_SECONDS)
  commit()
end

-- Gives the workers time to renew or settle their leases, after an outage.
local function grant_grace()
  for _, member in ipairs(call("ZRANGEBYSCORE", leases, 0, now + GRACE_SECONDS * 1000)) do
    local name, line = string.match(member, "^([^\n]*)\n(.*)$")
    if states_in(name)(line).host then
      -- Removing first lets this succeed when Redis is out of memory.
      write("ZREM", leases, member)
      set_deadline(name, line, GRACE_SECONDS)
    end
  end
  commit()
end

-- Ends overdue leases and delays. Every operation runs this first, so it depends on no one server.
local function expire()
  local expired = 0
  for _, member in ipairs(call("ZRANGEBYSCORE", leases, 0, now, "LIMIT", 0, EXPIRIES_AT_ONCE)) do
    local name, line = string.match(member, "^([^\n]*)\n(.*)$")
    local state = states_in(name)(line)
    write("ZREM", leases, member)
    if state.source then end_lease_or_delay(name, line, state) end
    commit()
    if state.holder then expired = expired + 1 end
  end
  -- Each server keeps the count for its metrics.
  if expired > 0 then redis.pcall("PUBLISH", key_of("wake", "all"), "expired " .. expired) end
end
