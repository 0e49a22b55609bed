-- Posts each file of a folder in turn, and prints the result as JSON. Arguments: FOLDER COUNT
-- Each request has an id of its own, as behind a proxy.
local requests, count, sent = {}, 0, 0

function init(args)
  count = tonumber(args[2])
  for index = 0, count - 1 do
    local file = assert(io.open(args[1] .. "/" .. index, "rb"))
    local first_line, rest = wrk.format("POST", nil, nil, file:read("*a")):match("^(.-\r\n)(.*)$")
    requests[index] = { first_line .. "X-Request-ID: 5f0c1c1e-9d2b-4c8e-a1f3-", "\r\n" .. rest }
    file:close()
  end
end

function request()
  sent = sent + 1
  local parts = requests[sent % count]
  return parts[1] .. string.format("%012x", sent) .. parts[2]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"per_second": %f, "median_ms": %f, "errors": %d}', summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
