"""The choice among finalists that were retrained on new seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.errors import RunError
from sweeper.results.statistics import mean_interval, tied_over_seeds
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.wording import score_text


def seed_for(spec: Spec, trial: int, repeat: int) -> int:
    """No two runs share a seed, so that their scores are independent, as the test of differences assumes."""
    return (spec.seed + 1000 * (trial + 1) + repeat) % 2**32


def conclude(spec: Spec, runs: Mapping[int, Sequence[TrialRecord]]) -> dict[str, Any]:
    """`runs` holds each finalist's ended runs. Its score in the sweep is left out: that one was picked for its luck."""
    finalists: list[dict[str, Any]] = []
    for number, own in runs.items():
        scores = [run.value for run in own if run.state == "complete" and run.value is not None]
        steady = len(scores) == len(own)
        finalists.append(
            {
                "number": number,
                "seeds": [run.seed for run in own],
                "scores": scores,
                "diverged": len(own) - len(scores),
                "mean": statistics.fmean(scores) if steady else None,
                "interval": list(mean_interval(scores)) if steady else None,
            }
        )
    sound = [finalist for finalist in finalists if not finalist["diverged"]]
    if not sound:
        raise RunError("Every finalist diverged on a new seed. Lower the learning rates, or confirm more with --top.")
    if not spec.kind.knows_training and all(len(set(finalist["scores"])) == 1 for finalist in sound):
        raise RunError("Every seed gave the same score. Seed your script from $SWEEPER_SEED.")
    sound.sort(key=lambda finalist: spec.objective.cost(finalist["mean"]))
    tied = tied_over_seeds([finalist["scores"] for finalist in sound], 0)
    return {
        "choice": sound[0]["number"],
        "tied": [sound[index]["number"] for index in tied],
        "finalists": sound + [finalist for finalist in finalists if finalist["diverged"]],
        "test": None,
    }


def sentences(confirmation: dict[str, Any], metric: str, is_test_shown: bool) -> list[str]:
    lines, choice = [], confirmation["choice"]
    for finalist in confirmation["finalists"]:
        count, start = len(finalist["seeds"]), f"Trial {finalist['number']}"
        if finalist["diverged"]:
            lines.append(f"{start} diverged on {finalist['diverged']} of {count} new seeds, and is out.")
        else:
            low, high = map(score_text, finalist["interval"])
            mean = score_text(finalist["mean"])
            lines.append(f"{start}: mean {metric} {mean} over {count} new seeds (95% interval {low} to {high}).")
    if tied := confirmation["tied"]:
        lines.append(f"Trial {choice} has the best mean, but cannot be told apart from {trials_text(tied)}.")
    elif len(confirmation["finalists"]) > 1:
        lines.append(f"Trial {choice} is better than the other finalists.")
    if (test := confirmation["test"]) and not is_test_shown:
        scores = ", ".join(f"{name} {score_text(value)}" for name, value in test.items())
        lines.append(f"On data.test, trial {choice} has {scores}.")
    return lines


def trials_text(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 12} more" if len(numbers) > 12 else ""
    return f"trial{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:12]))}{more}"
