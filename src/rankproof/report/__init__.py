"""Stored reports: reading and merging them, and their views (terminal, JSON, JUnit and HTML)."""
