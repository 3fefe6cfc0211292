-- Every operation of the Redis store. Lines come and go as one string, with newlines between them,
-- which keeps a million of them clear of the limits on arguments and replies.
-- An operation gets a queue's name, and a request whose fields are named as in base.py.

-- What a line of a reply takes in lq, besides its text.
local LINE_MEMORY = 64
local OLDER_FORMATS = {["1"] = true, ["2"] = true}
local SUFFIXES = {".running", ".delayed", ".done", ".failed"}

local function split(text)
  local lines, count = {}, 0
  for line in string.gmatch(text, "[^\n]+") do
    count = count + 1
    lines[count] = line
  end
  return lines
end

local function join(lines) return table.concat(lines, "\n") end

-- Returns a function that gives a line as the reply shows it: behind its report, if that is wanted.
local function formatter(name, request)
  if not request.with_reports then return function(line) return line end end
  local report_of, state_of = reports_in(name), states_in(name)
  return function(line)
    local report, state = report_of(line) or "", state_of(line)
    if state.host and state.holder then
      local seconds = math.max(now - state.started, 0) / 1000
      report = report .. '\r{"host":' .. state.host .. string.format(',"seconds":%.3f}', seconds)
    elseif state.lapsed_holder and not state.is_added_again then
      report = report .. '\r{"lapsed":"' .. state.lapsed_holder .. '"}'
    end
    return report .. "\t" .. line
  end
end

local function reply_with(name, request, lines)
  local row_for, rows = formatter(name, request), {}
  for i, line in ipairs(lines) do rows[i] = row_for(line) end
  return join(rows)
end

-- Returns the lines that `accepts` lets pass, added to `kept` until that has `most`.
local function filter(lines, accepts, most, kept)
  kept = kept or {}
  for _, line in ipairs(lines) do
    if #kept == most then break end
    if accepts(line) then kept[#kept + 1] = line end
  end
  return kept
end

-- Returns the lines that the request's `among`, `holder` and `most` select, and `accepts` too.
local function select_lines(name, request, accepts)
  local size, holder, found = size_of(name), request.holder, {}
  local most, state_of = math.min(tonumber(request.most) or size, size), holder and states_in(name)
  local function is_selected(line)
    if request.among and not holds(name, line) then return false end
    -- An empty holder selects the lines that have no lease.
    if holder == "" and state_of(line).holder then return false end
    if holder and holder ~= "" and state_of(line).holder ~= holder then return false end
    return not accepts or accepts(line)
  end
  if request.among then return filter(split(request.among), is_selected, most) end
  local key, first, count = key_of("queue", name), 0, most
  while #found < most and first < size do
    filter(call("ZRANGE", key, first, first + count - 1), is_selected, most, found)
    first, count = first + count, math.min(2 * count, BATCH)
  end
  return found
end

local function absent_from(name, lines)
  if size_of(name) == 0 then return lines end
  return filter(lines, function(line) return not holds(name, line) end)
end

local function not_delayed(name, lines)
  if size_of(name .. ".delayed") == 0 then return lines end
  local state_of = states_in(name .. ".delayed")
  return filter(lines, function(line) return not is_delayed(state_of(line)) end)
end

local function remove_present(name, lines)
  remove(name, filter(lines, function(line) return holds(name, line) end))
end

-- Sees that these lines stay in the queue even if their lapsed leases are reclaimed.
local function note_added_again(name, lines)
  local state_of = states_in(name)
  for _, line in ipairs(lines) do
    local state = state_of(line)
    if state.lapsed_holder then set_lapsed(name, line, state.expiries, state, true) end
  end
end

-- Names this store until its keys are lost. The operation is done by now, so this must not fail.
local function identity()
  local key = prefix .. "identity"
  local found = redis.pcall("GET", key)
  if type(found) == "string" then return found end
  -- Removing first lets this succeed when Redis is out of memory.
  redis.pcall("UNLINK", key)
  local made = clock[1] .. "." .. clock[2]
  return redis.pcall("SET", key, made).ok and made or ""
end

local operations = {}

function operations.next_expiry()
  local deadline = call("ZRANGE", leases, 0, 0, "WITHSCORES")[2]
  return deadline and math.max(math.ceil(deadline - now), 0) or -1
end

function operations.sizes()
  local sizes = {}
  for i, name in ipairs(call("SMEMBERS", names)) do sizes[i] = {name, size_of(name)} end
  return sizes
end

-- A write that does nothing, which Redis still refuses if it cannot save or lacks its replicas.
function operations.check() return call("ZREM", leases, "") end

function operations.statistics()
  local sizes, leased = operations.sizes(), 0
  for _, size in ipairs(sizes) do
    if string.sub(size[1], -#".delayed") ~= ".delayed" then
      local state_of = states_in(size[1])
      for _, line in ipairs(call("HKEYS", key_of("marks", size[1]))) do
        if state_of(line).holder then leased = leased + 1 end
      end
    end
  end
  return {sizes, leased}
end

function operations.clear()
  local removed = 0
  for _, name in ipairs(call("SMEMBERS", names)) do removed = removed + drop(name) end
  return removed
end

function operations.lines(name, request)
  return reply_with(name, request, select_lines(name, request))
end

-- Returns about `room` bytes of the lines whose positions are after `after` and up to `last`, by
-- default the queue's last. Also returns the position reached, or "" at the end, and `last`.
function operations.part(name, request)
  local key, row_for, rows = key_of("queue", name), formatter(name, request), {}
  local last = request.last or call("ZRANGE", key, -1, -1, "WITHSCORES")[2] or "0"
  local after, most, room = request.after or "-inf", tonumber(request.most), request.room
  repeat
    local found = call("ZRANGEBYSCORE", key, "(" .. after, last, "WITHSCORES", "LIMIT", 0, 50)
    for i = 1, #found, 2 do
      rows[#rows + 1] = row_for(found[i])
      after, room = found[i + 1], room - #rows[#rows] - LINE_MEMORY
      if #rows == most or after == last then return {join(rows), "", last} end
      if room <= 0 then return {join(rows), after, last} end
    end
  until #found == 0
  return {join(rows), "", last}
end

local function add_delayed(name, lines, seconds)
  local state_of, newly_delayed = states_in(name .. ".delayed"), 0
  local report_of = reports_in(name .. ".delayed")
  add(name .. ".delayed", lines)
  for _, line in ipairs(lines) do
    local state = state_of(line)
    if not is_delayed(state) then newly_delayed = newly_delayed + 1 end
    local is_retry = is_delayed(state) and report_of(line)
    if not is_retry then delay(name, line, state, state.expiries, seconds) end
  end
  return newly_delayed
end

function operations.add(name, request)
  local lines, size_before = split(request.lines), size_of(name)
  for _, suffix in ipairs(request.only_new and SUFFIXES or {}) do
    lines = absent_from(name .. suffix, lines)
  end
  if not request.only_new then note_added_again(name, lines) end
  if request.delay then return add_delayed(name, absent_from(name, lines), request.delay) end
  add(name, not_delayed(name, lines), request.first)
  commit()
  return size_of(name) - size_before
end

function operations.replace(name, request)
  local lines = not_delayed(name, split(request.lines))
  local state_of, report_of = states_in(name), reports_in(name)
  local last = #lines > 0 and reserve(#lines)
  drop(name)
  add(name, lines, false, last)
  -- A line that has run, and waits to run again, keeps its counts.
  for _, line in ipairs(lines) do
    local state = state_of(line)
    local report = not state.source and report_of(line)
    bring_report(name, line, report)
    if state.lapsed_holder then
      set_lapsed(name, line, state.expiries, state, true)
    elseif report and state.expiries > 0 then
      set_expiries(name, line, state.expiries)
    end
  end
  return #lines
end

function operations.remove(name, request)
  if not (request.among or request.holder) then return drop(name) end
  local lines = select_lines(name, request)
  remove(name, lines)
  return #lines
end

function operations.touch(name, request)
  local state_of = states_in(name)
  local lines = select_lines(name, request, function(line) return state_of(line).holder end)
  for _, line in ipairs(lines) do
    -- Removing first lets a renewal succeed when Redis is out of memory.
    write("ZREM", leases, lease_member(name, line))
    set_deadline(name, line, request.seconds)
  end
  return join(lines)
end

-- Returns the moved lines that are to arrive in `target`, so that none both waits and is delayed.
local function admit(source, target, lines, request)
  if source == target then return lines end
  if request.delay then
    remove_present(target, lines)
    return lines
  end
  note_added_again(target, lines)
  local delayed = target .. ".delayed"
  if source == delayed or size_of(delayed) == 0 then return lines end
  if source == target .. ".failed" then
    remove_present(delayed, lines)
    return lines
  end
  local state_of, delay_of = states_in(source), states_in(delayed)
  return filter(lines, function(line)
    return not is_delayed(delay_of(line)) or state_of(line).source == target
  end)
end

-- Returns the lease that a take asks for, if any.
local function lease_in(request)
  if not request.seconds then return nil end
  local host = request.host ~= "" and request.host or nil
  return {
    tries = tonumber(request.tries) or 0, dead = request.dead, holder = request.new_holder,
    host = host, started = host and math.floor(now),
  }
end

-- Puts lines that are being removed from `source` into the request's target.
local function move(source, lines, request)
  local place = request.delay and request.target .. ".delayed" or request.target
  local state_of, report_of, state_there = states_in(source), reports_in(source), states_in(place)
  local lease = lease_in(request)
  -- The lines that must leave the queue of the other outcome.
  local other_queue, settled = nil, {}
  if not lease then lines = admit(source, request.target, lines, request) end
  add(place, lines)
  for _, line in ipairs(lines) do
    local state = state_of(line)
    -- Taking a leased line acknowledges it, which resets its count of expiries.
    local expiries = state.holder and 0 or state.expiries
    if lease then
      set_leased(place, line, expiries, source, lease)
      set_deadline(place, line, request.seconds)
    elseif request.delay then
      -- This delay replaces any that the line has there.
      local there = state_there(line)
      if place == source or is_delayed(there) then there = NO_STATE end
      delay(request.target, line, there, expiries, request.delay)
    end
    local keeps_report = lease or request.delay or state.holder
    local other = other_outcome(state, place)
    if other and state_there(line).lapsed_holder then write("HDEL", key_of("marks", place), line) end
    bring_report(place, line, request.report or keeps_report and report_of(line), other)
    if other and other ~= source and holds(other, line) then
      other_queue, settled[#settled + 1] = other, line
    end
  end
  remove(other_queue, settled)
end

-- Returns the lines taken. If there are none and a ticket is given, it returns what `enlist` does.
-- Several lines that need more than `room` bytes stay, and the reply is a list of that size.
function operations.take(name, request)
  local target, blocker = request.target, nil
  local state_there = request.seconds and target and target ~= name and states_in(target)
  if not (request.most or request.among) then request.most = 1 end
  local lines = select_lines(name, request, function(line)
    if not (state_there and state_there(line).holder) then return true end
    blocker = target
  end)
  if #lines == 0 and request.ticket then return enlist(name, request, blocker) end
  local reply = reply_with(name, request, lines)
  local size = #reply + #lines * LINE_MEMORY
  if #lines > 1 and not request.among and size > tonumber(request.room) then
    reply = {size}
  elseif #lines > 0 then
    remove(name, lines)
    if target then move(name, lines, request) end
    commit()
  end
  leave(name, request)
  return reply
end

-- Takes the first line for each of the callers.
function operations.shift(name)
  local lines = select_lines(name, {most = callers})
  remove(name, lines)
  return join(lines)
end

operations.leave = leave

-- Keeps a queue's waiters listed, and restarts a chain of wake-ups that has broken off. Returns
-- the tickets that are not on its list: they have missed their wake-up, or are watchers.
function operations.renew(name, request)
  local key, tickets = key_of("waiters", name), split(request.tickets)
  local missing = filter(tickets, function(ticket) return not call("ZSCORE", key, ticket) end)
  call("PEXPIRE", key, TICKET_LIFETIME_MS)
  local has_missed = false
  for _, ticket in ipairs(missing) do
    has_missed = has_missed or not call("ZSCORE", key_of("watchers", name), ticket)
  end
  if not has_missed then pcall(wake_next, name) end
  return join(missing)
end

-- Taking goes on from a Redis that evicts, so that workers can empty it.
local minds_eviction = {add = true, replace = true, check = true, inspect = true}
local info = minds_eviction[operation] and redis.pcall("INFO", "memory")
local has_info = type(info) == "string"

-- Returns 1 if Redis shows us its settings.
function operations.inspect() return has_info and 1 or 0 end

-- Returns an error if this Redis must not be used.
local function unfitness()
  local policy = has_info
    and string.match(info, "\nmaxmemory:[1-9].-\nmaxmemory_policy:(allkeys%S+)")
  if policy then
    return redis.error_reply("LQUNFIT its maxmemory-policy " .. policy ..
      " evicts whole queues: set it to noeviction")
  end
  if format and format ~= FORMAT and not OLDER_FORMATS[format] then
    return redis.error_reply("LQUNFIT the keys under " .. prefix .. " are of format " .. format ..
      ", and this lq reads " .. FORMAT)
  end
end

-- Each format only adds to the last, so the number is all that changes. It locks old servers out.
local function migrate()
  -- Removing first lets this succeed when Redis is out of memory.
  write("UNLINK", prefix .. "format")
  write("SET", prefix .. "format", FORMAT)
  commit()
end

-- Does what has become due since the last run, and reclaims the leases that the request names.
local function catch_up(request)
  if request.was_away then grant_grace() end
  expire()
  send_wake_ups()
  if request.holder and request.among then
    for _, line in ipairs(split(request.among)) do reclaim(request.name, line, request.holder) end
  end
  -- An expiry or a reclaim that is lost happens again, so it does not count.
  has_changed_queue = false
end

-- The run starts here.
local refusal = unfitness()
if refusal then return refusal end
if OLDER_FORMATS[format] then migrate() end
local request = {}
for i = 5, #ARGV, 2 do request[ARGV[i]] = ARGV[i + 1] end
catch_up(request)
local reply = operations[operation](request.name, request) or 0
commit()
if not has_written then
  -- A demoted primary would go on answering from old data. A write that does nothing exposes it.
  local probe = redis.pcall("ZREM", leases, "")
  if type(probe) == "table" and string.find(probe.err, "READONLY") then return probe end
end
send_wake_ups()
-- A server asks for the next expiry whenever it has connected again.
local with_eras = operation == "sizes" or operation == "next_expiry"
return {identity() .. "\n" .. stamp(with_eras), reply}
