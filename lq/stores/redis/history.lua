-- The store's revision and its eras, which lq/history.py explains.
local MOST_ERAS = 64
local revision_key, eras_key = prefix .. "revision", prefix .. "eras"

-- The operation is done by the time that these keys are used, so nothing here may fail.
local function text_at(key)
  local found = redis.pcall("GET", key)
  return type(found) == "string" and found or ""
end

local function begin_era(start)
  local starts = {start}
  for older in string.gmatch(text_at(eras_key), "%S+") do
    if #starts < MOST_ERAS then starts[#starts + 1] = older end
  end
  return redis.pcall("SET", eras_key, table.concat(starts, " ")).ok
end

-- Counts a change, and returns its revision. The name `new_era` starts with the highest number that
-- the caller's connection has seen, or with none until that connection has made a change.
local function count_change()
  local number, era = string.match(text_at(revision_key), "^(%d+):(%S+)$")
  number = tonumber(number) or 0
  local seen = tonumber(string.match(new_era, "^%d+"))
  local is_era_over = not era or not seen or seen > number
  if is_era_over and era ~= new_era then
    era = new_era
    if not begin_era(string.format("%d:%s", number + 1, era)) then return "" end
  end
  local revision = string.format("%d:%s", number + 1, era)
  return redis.pcall("SET", revision_key, revision).ok and revision or ""
end

-- Returns three lines: "changed" if this run changed a queue, the revision, and "eras" with the
-- eras if they are wanted.
local function stamp(with_eras)
  local revision = has_changed_queue and count_change() or text_at(revision_key)
  local eras = with_eras and "eras " .. text_at(eras_key) or ""
  return (has_changed_queue and "changed" or "") .. "\n" .. revision .. "\n" .. eras
end
