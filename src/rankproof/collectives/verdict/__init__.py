"""Turns what a sweep recorded into findings and a report."""
