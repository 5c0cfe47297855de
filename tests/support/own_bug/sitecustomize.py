"""Loaded into every Python process that a test starts. Makes one of rankproof's own functions raise."""

import builtins
import json
import os
from functools import reduce
from importlib import import_module

_BUG = json.loads(os.environ["OWN_BUG"])
_RANK = next((int(os.environ[name]) for name in ("RANK", "MLX_RANK", "PMI_RANK") if name in os.environ), None)


def _raise(*args, **keywords):
    raise getattr(builtins, _BUG["error"])("unsupported operand: '<' not supported")  # Words of a refusal, too.


if _RANK in _BUG["ranks"]:
    module, _, path = _BUG["where"].partition(":")
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, import_module(f"rankproof.{module}")), name, _raise)
