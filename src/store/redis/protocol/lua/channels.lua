-- Messages. Redisson's two channels carry only integers, and this crate's own carries the line's news.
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

  return { publish = publish, tell_line = tell_line }
end
