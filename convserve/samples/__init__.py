"""Real data for `convserve demo`. README.md credits it."""
