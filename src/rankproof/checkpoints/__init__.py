"""The disk: whether the shards of a checkpoint make up each tensor, whole and once. See `api.py`."""
