-- What the operations share.

-- Redis runs every definition in a script again on each call, at a cost that grows with the square of
-- their number. So each later file is a part: a function that defines and returns its operations. It
-- runs when a command first uses it.
local parts = {}

local function use(part)
  local operations = parts[part]
  if not operations then
    operations = part()
    parts[part] = operations
  end
  return operations
end

local PLAIN, READ, WRITE, PERMIT = string.byte('prws', 1, 4)
local NOT_HELD, RESTORED = -1, 1
-- How an acquire uses the line: it skips it, respects it, or joins it when refused.
local SKIP, RESPECT, JOIN = 1, 2, 3
-- Redisson wakes one waiter for the first message, all of them for the second, and nobody for the third.
local WAKE_ONE, WAKE_ALL, WAKE_NONE = '0', '1', '2'
-- How many of a lock's readers one command looks at.
local READERS_SAMPLE = 32

-- The running command's companions come after this position in KEYS, up to the next.
local companions_start = commands + (counter and 1 or 0)
local companions_end = companions_start

-- While its slot moves, a command may come without its companions.
local function has_companions()
  return companions_end > companions_start
end

local function companion(index)
  if companions_start + index > companions_end then
    error('TRYAGAIN the slot is moving', 0)
  end
  return keys[companions_start + index]
end

-- The line's sets follow a reader's marker among the companions. Permits have no readers.
local function line_keys(kind)
  if kind == PERMIT then
    return companion(1), companion(2)
  end
  local skip = kind == READ and 1 or 0
  return companion(skip + 1), companion(skip + 2), companion(skip + 3)
end

-- How a waiter is spelled in those sets.
local function member_of(field, ttl, kind)
  return field .. ':' .. string.char(kind) .. ttl
end

local function has_flag(letter)
  return string.find(args[5], letter, 1, true) ~= nil
end

local function not_a_lock()
  error('WRONGTYPE the key is not a lock', 0)
end

local function is_holder(field)
  return string.find(field, ':%-?%d+$') or string.find(field, ':%-?%d+:write$')
end

-- Returns the lock's TTL and mode, or nothing if it is free.
local function state(key)
  local ttl = call('PTTL', key)
  -- Kvrocks goes on reporting the TTL of a hash that has been emptied.
  if ttl == -2 or call('EXISTS', key) == 0 then
    return
  elseif ttl == -1 then
    not_a_lock()
  end
  return ttl, call('HGET', key, 'mode')
end

-- Returns at least `count` of a hash's fields if it has so many, each followed by its value.
local function some_fields(key, count)
  local entries = try('HRANDFIELD', key, count, 'WITHVALUES')
  -- Redis 6.0 has no such command.
  return entries.err and call('HGETALL', key) or entries
end

-- Holders with different leases share one TTL, so it only grows. This writes even when nothing
-- changes, because WAIT vouches only for what the connection has written.
local function extend(key, ttl)
  local left = call('PTTL', key)
  call('PEXPIRE', key, left > tonumber(ttl) and integer(left) or ttl)
end

local function reply_to_release(held, listeners)
  if not held then
    return NOT_HELD
  end
  return listeners ~= 0 and listeners or nil
end
