"""Watches a PyTorch job."""
