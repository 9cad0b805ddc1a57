-- A job's mark: one number that only grows, and says how far its ticks have come.

local function Marks()
  local function read_mark(key)
    return tonumber(call('HGET', key, 'mark')) or 0
  end

  local function raise_mark(key, keep, floor)
    if read_mark(key) < tonumber(floor) then
      call('HSET', key, 'mark', floor)
    end
    extend(key, keep)
  end

  return { read_mark = read_mark, raise_mark = raise_mark }
end
