"""The untuned model's outputs for each pair: computed once for a study, in parts, and kept with its tokens.

They come from a trial's own model before its first step, when it still is the untuned one. So no second model is held,
and no adapter has to be turned off.
"""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from sweeper.data.prepared import Prepared
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.folders import write_atomically
from sweeper.spec.trial import TrialSettings
from sweeper.training.batching.schedule import StepSchedule
from sweeper.training.ranks import Ranks

PART = 256  # pairs. A kill costs at most one part, and trials that start together share the parts out.
WAIT_SECONDS = 120  # for a part that another trial is computing


class Reference:
    """Every rank must make each call."""

    def __init__(self, prepared: Prepared, settings: TrialSettings, ranks: Ranks) -> None:
        model = settings.model
        self.seed = settings.study_seed
        self.ranks = ranks
        self.folder = prepared.reference(model.quantization, model.double_quant, model.dtype, settings.base_dtype)
        self.values: dict[str, np.ndarray] = {}  # by split
        self.known: set[Path] = set()

    def missing(self, split: Split, rows: np.ndarray) -> dict[Path, np.ndarray]:
        """Reads the parts that hold any of `rows`, and returns the rows of those that nobody has computed, by file."""
        # In the order of training, so that a short trial needs only the first parts.
        order = StepSchedule(examples=len(split), batch_size=len(split), epochs=1, seed=self.seed).rows(0)
        is_wanted = np.isin(order, rows)
        parts = {}
        for start in range(0, len(order), PART):
            path = self.folder / f"{split.name}.{start}.json"
            part = order[start : start + PART]
            if is_wanted[start : start + PART].any() and not self._read(split, path, part):
                parts[path] = part
        return parts

    def fill(
        self, split: Split, rows: np.ndarray, compute: Callable[[np.ndarray], np.ndarray], goes_on: Callable[[], bool]
    ) -> bool:
        """Computes the missing parts, and returns False if it was told to stop.

        The first round passes over the parts that other trials are computing. The second waits for each for a while,
        and then computes it all the same.
        """
        for patience in (0, WAIT_SECONDS):
            for path, part in self.missing(split, rows).items():
                with contextlib.ExitStack() as locks:
                    is_ours = self.ranks.agree(self.ranks.is_first and _lock(locks, path, patience, goes_on))
                    if not self.ranks.agree(goes_on()):
                        return False
                    if (is_ours or patience) and not self._read(split, path, part):
                        self._store(split, path, part, compute(part))
        return True

    def _store(self, split: Split, path: Path, part: np.ndarray, outputs: np.ndarray) -> None:
        self._keep(split, path, part, outputs)
        if self.ranks.is_first:
            write_atomically(path, json.dumps(outputs.tolist()))
            print(f"computed the untuned model's log-probabilities: {path.name}", flush=True)

    def _read(self, split: Split, path: Path, part: np.ndarray) -> bool:
        """Reads a part unless it is known, and tells whether it is known now."""
        if path in self.known:
            return True
        outputs = None
        if self.ranks.is_first:
            with contextlib.suppress(OSError, ValueError):
                outputs = np.array(json.loads(path.read_bytes()), float).reshape(len(part), -1)
        outputs = self.ranks.gather_objects(outputs)[0]
        if outputs is None:
            return False
        self._keep(split, path, part, outputs)
        return True

    def _keep(self, split: Split, path: Path, part: np.ndarray, outputs: np.ndarray) -> None:
        if split.name not in self.values:
            self.values[split.name] = np.full((len(split), outputs.shape[1]), np.nan)
        self.values[split.name][part] = outputs
        self.known.add(path)


def _lock(stack: contextlib.ExitStack, path: Path, patience: float, goes_on: Callable[[], bool]) -> bool:
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    deadline = time.monotonic() + patience
    while True:
        with contextlib.suppress(Timeout):
            stack.enter_context(lock.acquire(timeout=min(patience, 0.2)))
            return True
        if time.monotonic() >= deadline or not goes_on():
            return False
