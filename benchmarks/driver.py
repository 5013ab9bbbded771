"""What the driver itself costs.

python benchmarks/driver.py history    its time for each trial, and that of `status`, at 1,000 and 10,000 trials
python benchmarks/driver.py slots      how busy it keeps many slots of sleeping trials; also inside a Slurm allocation
python benchmarks/driver.py reuse      the wait between two trials of a reused worker, and its memory over 50 trials
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import sweeper

SCRIPT = """
import sys, time, sweeper
x, began = sweeper.params()["x"], time.time()
for progress in (0.25, 0.5, 1):
    time.sleep(float(sys.argv[1]) / 3)
    sweeper.report_metrics(progress, eval_loss=x + 1 - progress, began=began, now=time.time())
"""


def spec_of(seconds: float, slots: int) -> dict:
    Path("trial.py").write_text(SCRIPT)
    return {
        "command": [sys.executable, "trial.py", str(seconds)],
        "search": {"x": {"low": 0.0, "high": 1.0}},
        "sweep": {"sampler": "random", "pruner": "none"},
        "resources": {"devices": f"cpu:{slots}"},
        "wandb": {"mode": "disabled"},
    }


def command_seconds(*arguments: str) -> float:
    times = []
    for _ in range(3):
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "sweeper", *arguments], check=True, stdout=subprocess.DEVNULL)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def history(options: argparse.Namespace) -> None:
    """The history is copies of one real trial, each at another point. Then 50 more really run."""
    spec = spec_of(0, 1)
    rng = random.Random(0)
    study = sweeper.run(spec, trials=1, quiet=True)
    print(f"--help: {command_seconds('--help'):.2f} s")
    for size in (1000, 10_000):
        with study.store.change() as change:
            first = change.trial(0)
            for _ in range(change.count(), size):
                x = rng.random()
                trial = change.add({"x": x})
                trial.state = "complete"
                trial.value = x
                trial.selected_at = 1.0
                trial.spans = first.spans
                trial.history = [point.with_scores({"eval_loss": x + 1 - point.progress}) for point in first.history]
                change.save(trial)
        status = command_seconds("status", "sweep")
        cpu_before = time.process_time()
        ran = sweeper.run(spec, trials=size + 50, quiet=True).snapshot().trials[size:]
        cpu = (time.process_time() - cpu_before) / 50
        interval = (ran[-1].spans[0].start - ran[0].spans[0].start) / 49
        print(f"{size:>6,} trials: one every {interval:.2f} s, {cpu:.2f} s of it the driver's; status {status:.2f} s")


def slots(options: argparse.Namespace) -> None:
    """Busy is time inside a script's own loop, from the driver's first claim to the last trial's end."""
    spec = spec_of(options.seconds, options.slots)
    trials = sweeper.run(spec, trials=options.slots * options.rounds, quiet=True).snapshot().trials
    busy = sum(trial.history[-1].scores["now"] - trial.history[-1].scores["began"] for trial in trials)
    whole = max(trial.spans[-1].end for trial in trials) - min(trial.spans[0].start for trial in trials)
    print(f"{options.slots} slots, {options.seconds:g} s a trial: {busy / whole / options.slots:.1%} busy", end="")
    print(f", {len(trials) / whole:.1f} trials a second")


def reuse(options: argparse.Namespace) -> None:
    rows = [{"prompt": f"{n} plus one is", "completion": f" {n + 1}"} for n in range(8)]
    Path("rows.json").write_text(json.dumps(rows))
    spec = {"model": {"name": options.model}, "data": {"train": "rows.json", "eval": 0.2, "max_train_examples": 1}}
    spec |= {"search": {"learning_rate": {"low": 1e-4, "high": 1e-3}}, "wandb": {"mode": "disabled"}}
    spec |= {"sweep": {"trials": 50, "evaluate_at": [1], "generation": {"samples": 0}}}
    seen: dict[tuple[int, str], tuple[float, int]] = {}

    def watch() -> None:
        family = []
        for number in range(50):
            log = Path(f"sweeps/sweep/trials/{number}/attempt-1/events.jsonl")
            for kind in ("started", "finished"):
                while not (log.exists() and f'"{kind}"' in log.read_text()):
                    time.sleep(0.02)
                now = time.monotonic()
                resident = 0
                if number == 0:
                    family = psutil.Process().children(recursive=True)
                else:
                    resident = max((child.memory_info().rss for child in family), default=0)
                seen[number, kind] = (now, resident)

    threading.Thread(target=watch, daemon=True).start()
    sweeper.run(spec, quiet=True)
    waits = [seen[number + 1, "started"][0] - seen[number, "finished"][0] for number in range(49)]
    print(f"between two trials: median {statistics.median(waits):.2f} s, most {max(waits):.2f} s")
    print(
        "worker's MiB at the start of trials 2, 10, 25, 50:",
        *(seen[n - 1, "started"][1] >> 20 for n in (2, 10, 25, 50)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["history", "slots", "reuse"])
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch, contextlib.chdir(scratch):
        globals()[arguments.what](arguments)
