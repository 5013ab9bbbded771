"""What a trial knows beyond its weights and optimiser. It travels in the checkpoint, whose wholeness it vouches for."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from sweeper import manifest
from sweeper.errors import RunError
from sweeper.protocol.keys import Keyed
from sweeper.training.failures import DamagedCheckpoint
from sweeper.training.modeling.saving import check_whole

_STATE_FILE = "sweeper.json"


@dataclass
class TrialState(
    Keyed, keys="step first_loss exploded_steps best_value:best_cost best_weights frozen_modules gathered"
):
    step: int = 0  # how many are done
    first_loss: float | None = None
    exploded_steps: int = 0
    best_cost: float | None = None
    best_weights: str | None = None  # relative to the trial's folder
    # A pattern for what does not train. Once it is chosen, the optimiser's state has entries for just the rest.
    frozen_modules: str | None = None
    gathered: bool = False  # a sharded model's checkpoint holds whole tensors, and not each rank's shards

    def save(self, checkpoint: Path) -> None:
        """Writes the state and the manifest. Call it once the checkpoint's other files are there."""
        (checkpoint / _STATE_FILE).write_text(json.dumps(self.to_json()))
        (checkpoint / manifest.NAME).write_text(manifest.text_for(checkpoint))

    @classmethod
    def load(cls, checkpoint: Path) -> "TrialState":
        return cls.from_json(json.loads((checkpoint / _STATE_FILE).read_text()))


def check_checkpoint(checkpoint: Path, trial_folder: Path, best_weights: str | None) -> None:
    """Raises `DamagedCheckpoint` unless the checkpoint, and the best weights that lie outside it, are whole.

    `best_weights` names weights that became the best after the checkpoint was written, at its own step.
    """
    if name := manifest.damaged_file(checkpoint):
        raise DamagedCheckpoint(f"its checkpoint's {name} is damaged")
    try:
        best_weights = best_weights or TrialState.load(checkpoint).best_weights
        if best_weights:
            check_whole(trial_folder / best_weights, expected_values=1)
    except (FileNotFoundError, ValueError, TypeError, SafetensorError, RunError) as error:
        raise DamagedCheckpoint(f"its checkpoint is damaged: {error}") from None
