"""Replays sweeper's own scheduler over a table of recorded learning curves.

    python benchmarks/replay.py TABLE.json [--budget B] [--json]

A table is a list of tasks, `{name, hidden_size, runs: [{params, curve: [[progress, loss], ...]}]}`. Integers, such as
rank and batch size, are searched as lists of their recorded values, and the rest as ranges. Each sampled point is
snapped to the nearest recorded run in log space. Cost is in full trials. Regret is the best complete trial's best loss
over the table's best, both at 1/8, 1/4, 1/2 and 1. Both are averaged over tasks and seeds.
"""

import argparse
import heapq
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optuna

from sweeper.protocol.history import HistoryPoint
from sweeper.search import scheduler
from sweeper.search.trials import Context, Earlier, Size
from sweeper.spec.settings import Spec
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records import TrialRecord

FRACTIONS = (0.125, 0.25, 0.5, 1.0)
OURS = {"auto": ("auto", "auto"), "tpe+median": ("tpe", "median"), "tpe+halving": ("tpe", "halving")}
STOCK = {
    "optuna tpe": optuna.pruners.NopPruner,
    "optuna tpe+median": lambda: optuna.pruners.MedianPruner(n_startup_trials=2),
    "optuna tpe+halving": lambda: optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
}
EARLIER_BUDGET = 8
USUAL_TRIALS = 24


class Task:
    """The recorded runs of one task, and the search space that they span."""

    def __init__(self, task: dict, ranges: bool = False) -> None:
        self.sizes = {PLAIN_KEY: Size(hidden_size=task.get("hidden_size"))}
        self.runs = task["runs"]
        self.ranges = {}
        self.space = {}
        for name in self.runs[0]["params"]:
            values = [run["params"][name] for run in self.runs]
            is_integer = isinstance(values[0], int)
            self.ranges[name] = {"low": min(values), "high": max(values), "log": min(values) > 0, "integer": is_integer}
            if is_integer and not ranges:
                self.space[name] = sorted(set(values))
            else:
                self.space[name] = self.ranges[name]
        self.best = min(min(self.losses(run)) for run in self.runs)
        self.places = np.array([self.place(run["params"]) for run in self.runs])

    @staticmethod
    def losses(run: dict) -> list[float]:
        return [next(loss for progress, loss in run["curve"] if progress >= at - 1e-9) for at in FRACTIONS]

    def place(self, params: dict) -> list[float]:
        return [math.log(params[name]) if span["log"] else params[name] for name, span in self.ranges.items()]

    def curve(self, params: dict) -> list[float]:
        """Returns the losses of the recorded run that is nearest to these values."""
        distances = ((self.places - self.place(params)) ** 2).sum(1)
        return self.losses(self.runs[distances.argmin()])


def spec_for(task: Task, policy: str, seed: int, count: float, budget: float | None) -> Spec:
    sampler, pruner = OURS[policy]
    sweep = {"budget": budget, "sampler": sampler, "pruner": pruner, "direction": "minimize"}
    spec = Spec.model_validate({"study": "replay", "seed": seed, "search": task.space, "sweep": sweep})
    return spec.with_settings({"sweep.trials": count})


def replay(
    task: Task, spec: Spec, slots: int = 1, earlier: Sequence[Earlier] = (), parks: bool = True, until: float = math.inf
) -> list[TrialRecord]:
    """Returns the study's trials at its end, or once it has cost `until`. Time goes in proportion to progress."""
    context = Context(sizes=task.sizes, earlier=earlier, parks=parks)
    trials: list[TrialRecord] = []
    due: list[tuple[float, int]] = []  # a heap: when each running trial is next evaluated, and its number
    now = 0.0

    def train(trial: TrialRecord) -> None:
        trial.state = "running"
        trial.parked = False
        heapq.heappush(due, (now + FRACTIONS[len(trial.history)] - trial.progress, trial.number))

    while True:
        while len(due) < slots and (trial := claim(spec, trials, context)):
            train(trial)
        if not due:
            return trials
        now, number = heapq.heappop(due)
        trial = trials[number]
        step = len(trial.history)
        if cost_of(trials) + FRACTIONS[step] - trial.progress > until:
            return trials
        trial.progress = FRACTIONS[step]
        trial.history.append(HistoryPoint(trial.progress, {"eval_loss": task.curve(trial.params)[step]}))
        judge(spec, trial, trials, context)
        if trial.state == "running":
            train(trial)
            continue
        for other in scheduler.crowded_out(spec, trials, context):
            other.state = "pruned"
            other.parked = False


def claim(spec: Spec, trials: list[TrialRecord], context: Context) -> TrialRecord | None:
    """Returns the trial that a free slot runs next. A new one is added to `trials`."""
    chosen = scheduler.next_trial(spec, trials, context)
    if chosen is None:
        return None
    if isinstance(chosen, int):
        return trials[chosen]
    variant = spec.variant_key(chosen.params)
    weight = context.size_of(variant).weight
    trial = TrialRecord(len(trials), chosen.params, variant=variant, weight=weight, optuna_attrs=chosen.optuna_attrs)
    trials.append(trial)
    return trial


def judge(spec: Spec, trial: TrialRecord, trials: Sequence[TrialRecord], context: Context) -> None:
    """Ends or parks a trial that has just been evaluated, unless it goes on."""
    stop = scheduler.decide(spec, trial, [other for other in trials if other is not trial], context)
    if stop:
        trial.state = stop.state
    elif trial.progress == 1:
        trial.state = "complete"
    else:
        return
    trial.parked = trial.state == "paused"
    trial.parked_at = trial.progress


def cost_of(trials: Sequence[TrialRecord]) -> float:
    return sum(trial.progress for trial in trials)


def winner_of(trials: Sequence[TrialRecord]) -> float:
    return min(point.scores["eval_loss"] for trial in trials if trial.state == "complete" for point in trial.history)


def earlier_study(task: Task, seed: int, misleads: bool) -> Earlier:
    """Returns what `auto` left of a study of `task`. One that misleads ranks the same trials the other way round."""
    spec = spec_for(task, "auto", seed + 1000, math.inf, EARLIER_BUDGET)
    trials = replay(task, spec)
    if misleads:
        for step in range(len(FRACTIONS)):
            reverse_ranks([trial.history[step] for trial in trials if len(trial.history) > step])
    return Earlier(spec, trials)


def reverse_ranks(points: Sequence[HistoryPoint]) -> None:
    """Gives the best of these evaluations the worst one's loss, and so on."""
    best_first = sorted(points, key=lambda point: point.scores["eval_loss"])
    losses = [point.scores["eval_loss"] for point in best_first]
    for point, loss in zip(best_first, reversed(losses), strict=True):
        point.scores["eval_loss"] = loss


def suggest(trial: optuna.Trial, name: str, span: dict | list) -> float:
    if isinstance(span, list):
        return trial.suggest_categorical(name, span)
    if span["integer"]:
        return trial.suggest_int(name, span["low"], span["high"], log=span["log"])
    return trial.suggest_float(name, span["low"], span["high"], log=span["log"])


def replay_stock(
    task: Task, pruner: optuna.pruners.BasePruner, seed: int, count: float, budget: float
) -> tuple[float, float]:
    """Runs a plain Optuna study, and returns its cost and its best loss."""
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
    while len(study.trials) < count and cost + 1 <= budget:
        study.optimize(objective, n_trials=1)
    return cost, study.best_value


def measure(tasks: list[Task], index: int, policy: str, seed: int, options: argparse.Namespace) -> tuple[float, float]:
    """Returns one study's cost, and its regret in percent."""
    task = tasks[index]
    count = options.trials
    if not count:
        count = math.inf if options.budget else USUAL_TRIALS
    if policy in OURS:
        earlier = []
        if options.learn_from == "sibling":
            earlier.append(earlier_study(tasks[index - 1], seed, misleads=False))
        elif options.learn_from == "misleading":
            earlier.append(earlier_study(task, seed, misleads=True))
        spec = spec_for(task, policy, seed, count, options.budget)
        trials = replay(
            task, spec, slots=options.slots, earlier=earlier, parks=not options.no_parking, until=options.until
        )
        cost = cost_of(trials)
        winner = winner_of(trials)
    else:
        cost, winner = replay_stock(task, STOCK[policy](), seed, count, options.budget or math.inf)
    return cost, 100 * (winner / task.best - 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--budget", type=float, help="in full trials")
    parser.add_argument("--trials", type=int, help=f"{USUAL_TRIALS}, unless there is a budget")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--slots", type=int, default=1, help="trials in flight; the stock policies run one at a time")
    parser.add_argument("--ranges", action="store_true", help="search an integer's range, not its recorded values")
    parser.add_argument("--no-parking", action="store_true", help="as for a script that is not resumable")
    parser.add_argument("--until", type=float, default=math.inf, help="stop sweeper's study once it has cost this much")
    parser.add_argument(
        "--learn-from",
        choices=["sibling", "misleading"],
        help=f"a study with budget {EARLIER_BUDGET}: of the task before, or of this one with its ranks reversed",
    )
    parser.add_argument("--policies", nargs="+", default=[*OURS, *STOCK], choices=[*OURS, *STOCK])
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks = [Task(task, options.ranges) for task in json.loads(options.table.read_text())]
    if options.learn_from == "sibling" and len(tasks) < 2:
        raise SystemExit(f"{options.table} has one task, which has no sibling.")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    results = {}
    for policy in options.policies:
        runs = [measure(tasks, index, policy, seed, options) for index in range(len(tasks)) for seed in seeds]
        cost, regret = (round(statistics.fmean(values), 3) for values in zip(*runs, strict=True))
        results[policy] = {"cost": cost, "regret_percent": regret}
        if not options.json:
            print(f"{policy:<20} cost {cost:5.1f}   regret {regret:.2f}%")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
