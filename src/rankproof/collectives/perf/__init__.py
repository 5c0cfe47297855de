"""`rankproof perf`: nccl-tests' flags and table, on the sweep's ranks and with its checks."""
