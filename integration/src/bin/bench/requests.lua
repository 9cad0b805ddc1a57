-- For wrk. The arguments are a method, a path in which # stands for an id, and how many ids.

local requests, sent = {}, 0

function init(arguments)
  for id = 1, tonumber(arguments[3]) do
    local headers = { ['X-Resource'] = id, ['Idempotency-Key'] = id, ['X-Tenant'] = 't' }
    requests[id] = wrk.format(arguments[1], (arguments[2]:gsub('#', id)), headers)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
