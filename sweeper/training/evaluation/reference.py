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
    def __init__(self, prepared: Prepared, settings: TrialSettings, ranks: Ranks) -> None:
        model, self.seed, self.ranks = settings.model, settings.study_seed, ranks
        self.folder = prepared.reference(model.quantization, model.double_quant, model.dtype, settings.base_dtype)
        self.values: dict[str, np.ndarray] = {}
        self.known: set[Path] = set()

    def missing(self, split: Split, rows: np.ndarray) -> dict[Path, np.ndarray]:
        """Reads the parts that hold any of `rows`, and returns those that nobody has computed. Every rank must ask."""
        order = StepSchedule(len(split), len(split), 1, self.seed).rows(0)  # a short trial needs only the first parts
        wanted, parts = np.isin(order, rows), {}
        for start in range(0, len(order), PART):
            if wanted[start : start + PART].any():
                parts[self.folder / f"{split.name}.{start}.json"] = order[start : start + PART]
        return {path: part for path, part in parts.items() if not self._read(split, path, part)}

    def fill(
        self, split: Split, rows: np.ndarray, compute: Callable[[np.ndarray], np.ndarray], goes_on: Callable[[], bool]
    ) -> bool:
        """False if it was told to stop."""
        for patience in (0, WAIT_SECONDS):
            for path, part in self.missing(split, rows).items():
                with contextlib.ExitStack() as stack:
                    is_ours = self.ranks.agree(self.ranks.rank > 0 or _lock(stack, path, patience, goes_on))
                    if not self.ranks.agree(goes_on()):
                        return False
                    if (is_ours or patience) and not self._read(split, path, part):
                        self._keep(split, path, part, found := compute(part))
                        if self.ranks.rank == 0:
                            write_atomically(path, json.dumps(found.tolist()))
                            print(f"computed the untuned model's log-probabilities: {path.name}", flush=True)
        return True

    def _read(self, split: Split, path: Path, part: np.ndarray) -> bool:
        if path not in self.known:
            found = None
            with contextlib.suppress(OSError, ValueError):
                found = (
                    np.array(json.loads(path.read_bytes()), float).reshape(len(part), -1)
                    if not self.ranks.rank
                    else None
                )
            if (found := self.ranks.gather_objects(found)[0]) is not None:
                self._keep(split, path, part, found)
        return path in self.known

    def _keep(self, split: Split, path: Path, part: np.ndarray, found: np.ndarray) -> None:
        if split.name not in self.values:
            self.values[split.name] = np.full((len(split), found.shape[1]), np.nan)
        self.values[split.name][part] = found
        self.known.add(path)


def _lock(stack: contextlib.ExitStack, path: Path, patience: float, goes_on: Callable[[], bool]) -> bool:
    path.parent.mkdir(exist_ok=True)
    lock, deadline = FileLock(path.with_suffix(".lock")), time.monotonic() + patience
    while True:
        with contextlib.suppress(Timeout):
            stack.enter_context(lock.acquire(timeout=min(patience, 0.2)))
            return True
        if time.monotonic() >= deadline or not goes_on():
            return False
