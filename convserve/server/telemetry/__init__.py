"""The log and the metrics. They observe results, and no request waits for them."""
