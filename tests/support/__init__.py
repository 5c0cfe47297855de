"""What the tests share: running the real command, and planting faults beneath it."""
