"""Checks that the shards of a checkpoint make up each tensor, whole and once.

`api.py` is the way in, and `auditing.py` has the steps. A reader in `formats/` turns the metadata into one description,
with the help of `containers/`. `stream/` then reads every byte once, and `checks/` judges the description and what was
read.
"""
