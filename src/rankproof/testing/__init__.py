"""A pytest plugin that runs a test on real ranks."""
