"""Starts the ranks, follows their records and ends them."""
