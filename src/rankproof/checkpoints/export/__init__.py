"""Turns a checkpoint into a folder that `from_pretrained` loads.

`exporting.py` has the steps. `names.py` picks the model's tensors, `layout.py` spreads them over files, `assets.py`
finds the config and the tokenizer, and `draft.py` makes the folder appear whole or not at all.
"""
