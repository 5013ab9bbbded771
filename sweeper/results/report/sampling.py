"""Builds the charts of the answers that `grpo` trials sampled while they trained."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.protocol import curves
from sweeper.results.report.figures import Figure, Figures, Line
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader

Steps = list[dict[str, Any]]

_MOST_TRIALS = 24
_MOST_POINTS = 50  # of one trial. Each is the mean of a stretch of steps, since a single step is noisy
_TITLES = {
    curves.REWARD: "reward",
    curves.NO_SIGNAL: "share of groups with no signal",
    curves.ANSWER_LENGTH: "tokens in an answer",
    curves.CUT_OFF: "share of answers cut off",
    curves.ENTROPY: "entropy",
    curves.KL: "KL divergence from untuned",
}


def steps_of(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord | None) -> dict[int, Steps]:
    """Returns by trial what its steps reported: for the winner, and those that got furthest."""
    if not reader.study.spec.train.task.learns_from_rewards:
        return {}
    furthest = sorted(trials, key=lambda trial: (trial is not winner, -trial.progress))[:_MOST_TRIALS]
    return {
        trial.number: [point for point in reader.curve(trial.number) if curves.ENTROPY in point] for trial in furthest
    }


def charts(figures: Figures, steps: Mapping[int, Steps]) -> list[Figure]:
    rewards = list(figures.spec.train.rewards)
    titles = _TITLES | {curves.of_reward(name): name for name in rewards}
    shown = []
    for name in curves.names(rewards):
        lines = [_line(trial, steps[trial.number], name) for trial in figures.trials if trial.number in steps]
        if any(line.x for line in lines):
            shown.append(figures.over_progress(lines, titles[name]))
    return shown


def _line(trial: TrialRecord, steps: Steps, name: str) -> Line:
    known = [step for step in steps if step.get(name) is not None]
    size = max(1, math.ceil(len(known) / _MOST_POINTS))
    stretches = [known[start : start + size] for start in range(0, len(known), size)]
    return Line(
        trial,
        x=[stretch[-1]["progress"] for stretch in stretches],
        y=[statistics.fmean(step[name] for step in stretch) for stretch in stretches],
    )
