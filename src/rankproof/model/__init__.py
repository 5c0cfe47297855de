"""The typed vocabulary that every layer shares: calls, what each op means, and what each command reports."""
