"""One simulated call on plain arrays, for tests that state every byte."""

import numpy as np

from rankproof.backends.protocol import Request, View
from rankproof.collectives.sim.catalog import read_fault
from rankproof.collectives.sim.cluster import build_cluster
from rankproof.collectives.sim.peers import HeldPeers
from rankproof.collectives.sim.sabotage import Saboteur
from rankproof.model.cases import DTYPES
from rankproof.model.meaning import flows

UNWRITTEN = 99


def simulator(spec, ranks):
    """A function from a case and each rank's input to each rank's output."""
    faults = [read_fault(spec)]
    saboteur = Saboteur(faults, build_cluster(faults, ranks))

    def call(case, inputs):
        dtype = DTYPES[case.dtype]
        peers = HeldPeers(case, [np.array(data, dtype.numpy).view(np.uint8) for data in inputs])
        begun, outputs = saboteur.begin(case), []
        for rank in range(ranks):
            output = np.full(sum(flow.count for flow in flows(case, ranks, rank)), UNWRITTEN, dtype.numpy)
            target = View(output.view(np.uint8), 0, dtype, output.shape, (1,))
            saboteur.deliver(begun, rank, Request(case, None, target, (), ()), peers)
            outputs.append(output.tolist())
        return outputs

    return call
