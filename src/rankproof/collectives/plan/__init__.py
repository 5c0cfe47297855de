"""Which cases a sweep runs."""
