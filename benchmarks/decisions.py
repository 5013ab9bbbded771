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
    rng, trials = random.Random(seed), []
    points = coordinates.points_at(spec.search, np.random.RandomState(seed).rand(size, len(spec.search)))
    for number, point in enumerate(points):
        is_open = number >= size - 17
        count = 1 if is_open else rng.choice((1, 1, 1, 2, 2, 3, 4))
        scores = list(zip(replay.FRACTIONS, task.curve(point), strict=True))[:count]
        state = "paused" if is_open else "complete" if count == 4 else "pruned"
        evaluations = [HistoryPoint(at, {"eval_loss": loss}) for at, loss in scores]
        trials.append(TrialRecord(number, point, state, history=evaluations, progress=scores[-1][0], parked=is_open))
    trials[-1].state, trials[-1].parked = "running", False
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
