"""Calls a function that may print, exit, crash or never return."""
