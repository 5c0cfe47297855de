"""Which rank, host or link is at fault."""
