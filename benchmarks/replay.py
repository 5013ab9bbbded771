"""Replays sweeper's own search code over a table of recorded learning curves.

    python benchmarks/replay.py TABLE.json [--json]

A table is a list of tasks, `{name, hidden_size, runs: [{params, curve: [[progress, loss], ...]}]}`. Integers, such as
rank and batch size, are searched as lists of their recorded values, and the rest as ranges. Each sampled point is
snapped to the nearest recorded run in log space. Cost is in full trials. Regret is the winner's best loss over the
table's best, both at 1/8, 1/4, 1/2 and 1. Both are averaged over tasks and seeds.
"""

import argparse
import heapq
import json
import math
import statistics
from pathlib import Path

import optuna

from sweeper.search.sampling import propose
from sweeper.search.scheduler import decide
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

FRACTIONS = (0.125, 0.25, 0.5, 1.0)
OURS = {"auto": ("auto", "auto"), "tpe+median": ("tpe", "median"), "tpe+halving": ("tpe", "halving")}
STOCK = {
    "optuna tpe": optuna.pruners.NopPruner,
    "optuna tpe+median": optuna.pruners.MedianPruner,
    "optuna tpe+halving": lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
}


class Task:
    def __init__(self, task: dict, ranges: bool = False) -> None:
        self.hidden_size, self.runs = task.get("hidden_size"), task["runs"]
        values = {name: [run["params"][name] for run in self.runs] for name in self.runs[0]["params"]}
        self.ranges = {
            name: {"low": min(all_), "high": max(all_), "log": min(all_) > 0, "integer": isinstance(all_[0], int)}
            for name, all_ in values.items()
        }
        listed = [name for name, span in self.ranges.items() if span["integer"] and not ranges]
        self.space = self.ranges | {name: sorted(set(values[name])) for name in listed}
        self.best = min(min(self.losses(run)) for run in self.runs)

    @staticmethod
    def losses(run: dict) -> list[float]:
        return [next(loss for progress, loss in run["curve"] if progress >= at - 1e-9) for at in FRACTIONS]

    def curve(self, params: dict) -> list[float]:
        def gap(name: str, a: float, b: float) -> float:
            return math.log(a / b) if self.ranges[name]["log"] else a - b

        def distance(run: dict) -> float:
            return sum(gap(name, value, run["params"][name]) ** 2 for name, value in params.items())

        return self.losses(min(self.runs, key=distance))


def replay(task: Task, sampler: str, pruner: str, seed: int, count: int = 24, slots: int = 1) -> tuple[float, float]:
    """The cost, and the winner's loss. Trials take time in proportion to their progress."""
    sweep = {"trials": count, "sampler": sampler, "pruner": pruner, "direction": "minimize"}
    spec = Spec.model_validate({"study": "replay", "seed": seed, "search": task.space, "sweep": sweep})
    trials: list[TrialRecord] = []
    due: list[tuple[float, int]] = []
    now = 0.0
    while True:
        while len(due) < slots and len(trials) < count and (params := propose(spec, trials, task.hidden_size)):
            heapq.heappush(due, (now + FRACTIONS[0], len(trials)))
            trials.append(TrialRecord(len(trials), params, "running"))
        if not due:
            break
        now, number = heapq.heappop(due)
        trial = trials[number]
        step = len(trial.history)
        trial.progress = FRACTIONS[step]
        trial.history.append({"progress": trial.progress, "eval_loss": task.curve(trial.params)[step]})
        stop = decide(spec, trial, [other for other in trials if other is not trial])
        if stop or trial.progress == 1:
            trial.state = stop.state if stop else "complete"
        else:
            heapq.heappush(due, (now + FRACTIONS[step + 1] - trial.progress, number))
    winner = min(point["eval_loss"] for trial in trials if trial.state == "complete" for point in trial.history)
    return sum(trial.progress for trial in trials), winner


def suggest(trial: optuna.Trial, name: str, span: dict | list) -> float:
    if isinstance(span, list):
        return trial.suggest_categorical(name, span)
    return (trial.suggest_int if span["integer"] else trial.suggest_float)(
        name, span["low"], span["high"], log=span["log"]
    )


def replay_stock(task: Task, pruner: optuna.pruners.BasePruner, seed: int, count: int) -> tuple[float, float]:
    cost = 0.0

    def objective(trial: optuna.Trial) -> float:
        nonlocal cost
        losses = task.curve({name: suggest(trial, name, span) for name, span in task.space.items()})
        for at, loss in zip(FRACTIONS[:-1], losses, strict=False):
            trial.report(loss, round(at * 8))
            if trial.should_prune():
                cost += at
                raise optuna.TrialPruned
        cost += 1
        return min(losses)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.optimize(objective, n_trials=count)
    return cost, study.best_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--slots", type=int, default=1, help="trials in flight; the stock policies run one at a time")
    parser.add_argument("--ranges", action="store_true", help="search an integer's range, not its recorded values")
    parser.add_argument("--policies", nargs="+", default=[*OURS, *STOCK], choices=[*OURS, *STOCK])
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks = [Task(task, options.ranges) for task in json.loads(options.table.read_text())]
    results = {}
    for policy in options.policies:
        costs, regrets = [], []
        for task in tasks:
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                if policy in OURS:
                    cost, winner = replay(task, *OURS[policy], seed, options.trials, options.slots)
                else:
                    cost, winner = replay_stock(task, STOCK[policy](), seed, options.trials)
                costs.append(cost)
                regrets.append(100 * (winner / task.best - 1))
        results[policy] = {
            "cost": round(statistics.fmean(costs), 3),
            "regret_percent": round(statistics.fmean(regrets), 3),
        }
        if not options.json:
            print(f"{policy:<20} cost {results[policy]['cost']:5.1f}   regret {results[policy]['regret_percent']:.2f}%")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
