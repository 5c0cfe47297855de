"""A call's true buffers in one process, for tests that spoil them by hand and ask what the diagnosis says."""

import msgspec
import numpy as np

from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.diagnose.wrong_call import WrongCall
from rankproof.collectives.evidence import Observation, Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import DTYPES, REDUCING_OPS, Case

EARLIER = Trial(Case("all_reduce", "float64", 3001, "sum"), 2, 0, 0)


class TrueCall:
    """The third call of a case, as one rank sees it, after two calls of `EARLIER`."""

    def __init__(self, op, dtype, count, *, ranks=3, rank=0, reduce="sum", **axes):
        self.case = Case(op, dtype, count, reduce if op in REDUCING_OPS else None, **axes)
        self.ranks, self.rank, self.serial = ranks, rank, 4
        self.dtype = DTYPES[dtype].numpy
        self.payload = Payload(self.case, 0, ranks)
        self.history = [EARLIER, Trial(self.case, 3, 0, 2)]

    def right(self, ago=0):
        return read_joined(self.payload.output(self.serial - ago, self.rank)).view(self.dtype)

    def inputs(self, ago=0):
        return [self.payload.input(self.serial - ago, rank).read().view(self.dtype) for rank in range(self.ranks)]

    def earlier_output(self):
        return read_joined(Payload(EARLIER.case, 0, self.ranks).output(1, self.rank))

    def diagnose(self, output, **wrong_call):
        diagnoser = Diagnoser(self.ranks, 1000)
        for trial in self.history:
            diagnoser.remember(trial)
        observed = np.ascontiguousarray(output).view(np.uint8)
        observation = diagnoser.diagnose(WrongCall(self.payload, self.serial, self.rank, observed, **wrong_call))
        # As it would cross from one rank to another.
        return msgspec.json.decode(msgspec.json.encode(observation), type=Observation)

    def read(self, output, **wrong_call):
        """The best explanation, or None."""
        return next(iter(self.diagnose(output, **wrong_call).explanations), None)
