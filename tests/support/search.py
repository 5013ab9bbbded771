"""Drives the search without a driver, on made-up scores."""

import itertools
import math
import random

from benchmarks import replay
from sweeper.protocol.history import HistoryPoint
from sweeper.search import sampling, scheduler
from sweeper.search.auto import policy
from sweeper.search.ranking import rank_trials
from sweeper.search.trials import Context, Size, Stop
from sweeper.spec import load_spec
from sweeper.store.records import TrialRecord

AT = replay.FRACTIONS
UNIT = {"x": {"low": 0.0, "high": 1.0}}


def spec_of(search=UNIT, seed=42, **sweep):
    return load_spec({"command": ["python"], "search": search, "sweep": sweep, "seed": seed})


def strict(**more):
    """Returns a context in which a sampler or pruner that fails is an error, instead of being passed over."""

    def warn(line):
        raise SystemExit(line)

    return Context(warn=warn, **more)


def propose(spec, trials, context):
    return sampling.propose(spec, rank_trials(spec, trials, context), context)


def simulate(spec, count, objective=lambda params: 1.0):
    """Returns up to `count` trials that no pruner saw. `objective` gives a score, or the state in which one dies."""
    trials = []
    while len(trials) < count and (proposal := propose(spec, trials, strict())) is not None:
        trial = TrialRecord(len(trials), proposal.params, "complete", optuna_attrs=proposal.optuna_attrs)
        outcome = objective(proposal.params)
        if isinstance(outcome, str):
            trial.state = outcome
        else:
            trial.history.append(HistoryPoint(1.0, {spec.sweep.metric: outcome}))
        trials.append(trial)
    return trials


def study_of(spec, scores, weights=None, parks=True, **more):
    """Returns the trials of a whole study on one slot. `scores` gives the metrics for some params at some progress."""
    sizes = {}
    if weights:
        sizes = {variant.key: Size(weight=weights[variant.values["model"]]) for variant in spec.variants}
    context = strict(parks=parks, sizes=sizes, **more)
    spec = spec.with_settings({"sweep.trials": spec.most_trials})
    trials = []
    while trial := replay.claim(spec, trials, context):
        trial.state = "running"
        trial.parked = False
        while trial.state == "running":
            trial.progress = AT[len(trial.history)]
            trial.history.append(HistoryPoint(trial.progress, scores(trial.params, trial.progress)))
            replay.judge(spec, trial, trials, context)
    return trials


def forgetful(params, at):
    return {"eval_loss": 2 - params["x"] * at**0.5, "forgotten": params["x"] ** 2 * at**0.1}


def prune_reason(spec, trial, others):
    stop = scheduler.decide(spec, trial, others, strict())
    return stop and stop.reason


def with_curve(*values, state="running", at=(0.125, 0.25, 0.5, 1.0), metric="eval_loss", number=0):
    history = [HistoryPoint(p, {metric: v}) for p, v in zip(at, values, strict=False)]
    progress = history[-1].progress if history else 0.0
    return TrialRecord(number, {"x": number / 9}, state, history=history, progress=progress)


def park_at_every_evaluation(monkeypatch):
    """The trials take turns, so that a worker serves another one in between."""
    monkeypatch.setattr(policy, "judge", lambda *_: Stop("paused", "its turn is over"))

    def least_advanced(spec, budget, context):
        if budget.may_start():
            return None
        return min(budget.promotable(), key=lambda trial: trial.progress, default=None)

    monkeypatch.setattr(policy, "promoted", least_advanced)


def made_up_task(seed, overfits):
    """Returns curves of another family than the recorded ones, under names that the search knows nothing about."""
    rng = random.Random(seed)
    peak = rng.uniform(-1, 1)
    runs = []
    for a, b in itertools.product(range(-8, 9), (1, 2, 4)):
        speed = math.exp(a / 8) * b**0.3 * (6 if overfits else 2)
        floor = 1 + 0.1 * (a / 4 - peak) ** 2
        curve = [[at, floor + math.exp(-speed * at) + overfits * 0.02 * speed * at + rng.gauss(0, 0.002)] for at in AT]
        runs.append({"params": {"a": math.exp(a / 4), "b": b}, "curve": curve})
    return replay.Task({"runs": runs}, ranges=True)
