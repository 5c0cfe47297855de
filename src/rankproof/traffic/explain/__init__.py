"""Makes findings of what the ranks answer when they are asked about a wrong call, a stall or a NaN."""
