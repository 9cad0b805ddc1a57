-- Turns for the waiters that are not in the line: Java's, and the plain ones of release 0.1.0. A lock
-- that is always passed on is never free for them. So while they listen, a release now and then
-- leaves the lock free for a short window.
--
-- Two more members of the line's set of due times say when the window ends, and when to look again.

local function Outsiders()
  local WINDOW, NEXT_LOOK = 'window', 'look'
  local WINDOW_MS, LOOK_MS = 10, 50
  -- A cluster does not count the listeners on its other nodes, so there a window is left on the chance.
  local BLIND_WINDOW_MS, BLIND_LOOK_MS = 4, 400

  -- Every process of this crate that listens on Redisson's channel also listens to the line.
  local function count_outsiders(key, kind)
    local listeners = use(Channels).publish(key, kind, WAKE_NONE)
    return listeners > 0 and listeners - use(Channels).tell_line(key, '') or 0
  end

  -- Opens a window if it is the outsiders' turn, and returns whether it has.
  local function open_window(key, kind)
    local due = line_keys(kind)
    local next_look = tonumber(call('ZSCORE', due, NEXT_LOOK))
    if next_look and next_look > now() then
      return false
    end
    local window, pause = nil, LOOK_MS
    if count_outsiders(key, kind) > 0 then
      window = WINDOW_MS
    elseif has_flag('c') then
      window, pause = next_look and BLIND_WINDOW_MS, BLIND_LOOK_MS
    end
    if window then
      call('ZADD', due, integer(now() + window * 1000), WINDOW)
    end
    call('ZADD', due, integer(now() + pause * 1000), NEXT_LOOK)
    return window ~= nil
  end

  -- With nobody in the line, the set of due times is needed only for those two members.
  local function expire_windows(kind)
    local due, line, readers = line_keys(kind)
    if call('EXISTS', line) == 0 and call('EXISTS', readers) == 0 then
      call('PEXPIRE', due, has_flag('c') and 2 * BLIND_LOOK_MS or LOOK_MS)
    end
  end

  -- Returns how many milliseconds an open window still lasts.
  local function window_left(due)
    local ends = tonumber(call('ZSCORE', due, WINDOW))
    return ends and ends > now() and use(Line).millis_until(ends) or nil
  end

  -- Java listens on the read/write channel alone, and this crate on both of Redisson's. While readers
  -- hold the lock, a Java listener is a writer.
  local function java_writer_waits(key)
    local listeners = use(Channels).publish(key, READ, WAKE_NONE)
    return listeners > 0 and listeners > use(Channels).publish(key, PLAIN, WAKE_NONE)
  end

  return {
    open_window = open_window,
    expire_windows = expire_windows,
    window_left = window_left,
    java_writer_waits = java_writer_waits,
  }
end
