-- What an operator may do to anyone's lock.

local function Admin()
  -- Returns the TTL, the mode and some of the holders.
  local function inspect(key, most)
    local ttl, mode = state(key)
    if not ttl then
      return NOT_HELD
    end
    local holders, entries = {}, some_fields(key, most + 1)
    for at = 1, math.min(#entries, 2 * (most + 1)), 2 do
      local field = entries[at]
      if is_holder(field) then
        holders[#holders + 1] = string.gsub(field, ':write$', '')
      elseif field ~= 'mode' then
        not_a_lock()
      end
    end
    return { ttl, mode or '', holders }
  end

  -- `notice` is a message up to its list of holders, whose ids need no escaping in JSON.
  -- It goes out before the waiters are woken, so that the holders hear first.
  local function force_release(key, most, channel, notice)
    local lock = inspect(key, most)
    if lock == NOT_HELD then
      return NOT_HELD
    end
    call('DEL', key)
    try('PUBLISH', channel, notice .. '["' .. table.concat(lock[3], '","') .. '"]}}')
    if lock[2] == '' then
      use(Channels).publish(key, PLAIN, WAKE_ONE)
    else
      use(Channels).publish(key, WRITE, WAKE_ALL)
    end
  end

  return { inspect = inspect, force_release = force_release }
end
