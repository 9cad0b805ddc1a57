-- Messages. Redisson's two channels carry only integers, and this crate's own carry the line's news.
-- keys.rs spells the same channels for the subscriber.

local function Channels()
  local function tagged(key)
    return string.find(key, '{', 1, true) and key or '{' .. key .. '}'
  end

  -- Publishes on Redisson's channel for this kind of lock, and returns how many processes listen. A
  -- refusal by the ACL is no reason to fail a release that has happened.
  local function publish(key, kind, message)
    local channel = ((kind == READ or kind == WRITE) and 'redisson_rwlock:' or 'redisson_lock__channel:') .. tagged(key)
    local listeners = tonumber(try('PUBLISH', channel, message)) or 0
    if has_flag('s') then
      return math.max(listeners, tonumber(try('SPUBLISH', channel, message)) or 0)
    end
    return listeners
  end

  -- Publishes to the processes that use the line as this script does, and returns how many listen.
  local function tell_line(key, message)
    return tonumber(try('PUBLISH', 'redisson_lock__channel:%%' .. tagged(key), message)) or 0
  end

  -- Tells a waiter that the lock has been passed to it. Only its own process hears this, so a hand-over
  -- costs the same however many wait. It returns a count of listeners that makes the releasing process
  -- expect more waiters, since there may be.
  local function tell_heir(key, field, place, grant)
    local client = string.match(field, '^[^:]*')
    try('PUBLISH', 'redisson_lock__channel:%%' .. client .. ':' .. tagged(key),
      field .. ' ' .. integer(place) .. ' ' .. integer(grant))
    return 2
  end

  return { publish = publish, tell_line = tell_line, tell_heir = tell_heir }
end
