"""Runs the script that follows with the guard's code for devices, on CPU tensors.

It is a model: an event ends some time after it is recorded, and asking one during a capture is an error, as in CUDA.
"""

import runpy
import sys
import time

import torch

from rankproof.traffic.watch.torch import calls, devices, pending, weights


class SlowEvent(torch.cpu.Event):
    is_capturing = False

    def record(self, stream=None):
        self._ends = time.monotonic() + 0.02

    def query(self):
        assert not SlowEvent.is_capturing, "operation not permitted when stream is capturing"
        return time.monotonic() > self._ends


torch.cpu.Event = SlowEvent
for module in (calls, devices, pending, weights):
    module.is_host = lambda device: False
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], {"SlowEvent": SlowEvent}, "__main__")
