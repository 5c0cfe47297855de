"""Compares the tensors of two checkpoints, whatever their formats and shardings.

`diffing.py` has the steps. `stored.py` reads any box of a tensor from its shards, and `compare.py` goes through two
tensors a tile at a time. An explanation in `explain/` builds from one side, with `views.py`, the tensor that the other
side would then hold, and is given only if the two are equal bit for bit.
"""
