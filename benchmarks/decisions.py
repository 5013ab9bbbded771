"""Times the search's two decisions under `auto`, with a long history stored.

    python benchmarks/decisions.py TABLE.json

The history is random points of the table's first task, most of them stopped early and 16 of them parked. Nothing is
carried over from one decision to the next.
"""

import argparse
import json
import math
import random
import statistics
import time
from pathlib import Path

import numpy as np
import replay

from sweeper.protocol.history import HistoryPoint
from sweeper.search import scheduler
from sweeper.search.auto import coordinates
from sweeper.search.trials import Context
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord


def history(task: replay.Task, spec: Spec, size: int, seed: int) -> list[TrialRecord]:
    """Returns `size` trials: finished ones, then 16 that are parked, and last the one that is running."""
    rng = random.Random(seed)
    positions = np.random.RandomState(seed).rand(size, len(spec.space))
    trials = []
    for number, point in enumerate(coordinates.points_at(spec.space, positions)):
        trial = TrialRecord(number, point, "running")
        count = 1
        if number < size - 17:
            count = rng.choice((1, 1, 1, 2, 2, 3, 4))
            trial.state = "complete" if count == 4 else "pruned"
        elif number < size - 1:
            trial.state = "paused"
            trial.parked = True
        scores = list(zip(replay.FRACTIONS, task.curve(point), strict=True))[:count]
        trial.history = [HistoryPoint(at, {"eval_loss": loss}) for at, loss in scores]
        trial.progress = trial.history[-1].progress
        trials.append(trial)
    return trials


def seconds(task: replay.Task, size: int, seed: int) -> tuple[float, float]:
    spec = replay.spec_for(task, "auto", seed, math.inf, 10.0 * size)
    trials = history(task, spec, size, seed)
    began = time.perf_counter()
    scheduler.decide(spec, trials[-1], trials[:-1], Context(sizes=task.sizes, parks=True))
    judged = time.perf_counter()
    scheduler.next_trial(spec, trials, Context(sizes=task.sizes, parks=True))
    return judged - began, time.perf_counter() - judged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    task = replay.Task(json.loads(parser.parse_args().table.read_text())[0])
    seconds(task, 20, 0)  # loads scipy
    for size in (200, 5000):
        judging, choosing = zip(*(seconds(task, size, seed) for seed in range(10)), strict=True)
        print(
            f"{size:>5,} trials: at an evaluation {statistics.median(judging):.2f} s, "
            f"for a free slot {statistics.median(choosing):.2f} s, at most {max(judging + choosing):.2f} s"
        )


if __name__ == "__main__":
    main()
