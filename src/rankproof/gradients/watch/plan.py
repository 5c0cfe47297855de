"""What one run of the script is to record."""

from dataclasses import dataclass

from rankproof.gradients.watch.probe import WeightMover
from rankproof.gradients.watch.replay_inputs import ReplayInputs


@dataclass(frozen=True)
class RecordingPlan:
    steps: int
    replay_inputs: ReplayInputs
    mover: WeightMover | None = None
    loss_scale: float = 1.0
    """The constant that the script means to have on its loss."""
    shrink: float = 1.0
    """A factor that we put on every loss."""
