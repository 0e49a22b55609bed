-- Posts each file of a folder in turn, and prints the result as JSON. Arguments: FOLDER COUNT
local requests, turn = {}, 0

function init(args)
  for index = 0, tonumber(args[2]) - 1 do
    local file = assert(io.open(args[1] .. "/" .. index, "rb"))
    requests[index] = wrk.format("POST", nil, nil, file:read("*a"))
    file:close()
  end
end

function request()
  turn = (turn + 1) % (#requests + 1)
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"per_second": %f, "median_ms": %f, "errors": %d}', summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
