"""The winner, and how far to believe it."""

import shlex
from collections.abc import Sequence
from typing import Any

from sweeper.results import cautions, confirmation
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.schema import BASELINE
from sweeper.store.studies import StudyReader
from sweeper.store.views import confirmation_of, ranked
from sweeper.wording import score_text

MOST_COMPARED = 100
FEWEST_PROMPTS = 10


def verdict_on(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> dict[str, Any]:
    study, spec = reader.study, reader.study.spec
    metric, confirmed = spec.sweep.metric, confirmation_of(study, trials)
    untuned = (study.baseline or {}).get(metric)
    gain = None if untuned is None or winner.value is None else spec.objective.cost(untuned - winner.value)
    order = ranked(spec, trials)
    found = _resampled(reader, order[:MOST_COMPARED]) if spec.objective.is_resampled else None
    interval, tied = found or (None, None)
    warnings = cautions.about(study, shlex.quote(study.name) + reader.database.option, trials, winner, tied or ())
    if confirmed:
        tied = confirmed["tied"]
        if found and winner is not order[0]:
            interval = (_resampled(reader, [winner]) or (None,))[0]
    elif study.confirmation:
        warnings.append("A better trial has come since the finalists were confirmed. Run sweeper confirm again.")
    return {
        "metric": metric,
        "baseline": study.baseline,
        "gain": gain,
        "loss_gain_interval": interval,
        "tied": tied,
        "compared": min(len(order), MOST_COMPARED) if found else 0,
        "warnings": warnings,
        "confirmation": confirmed,
    }


def _resampled(reader: StudyReader, order: Sequence[TrialRecord]) -> tuple[list[float], list[int]] | None:
    import numpy as np

    from sweeper.results.statistics import compare

    untuned, points = reader.example_losses(BASELINE, 0.0), reader.curve(BASELINE)
    if untuned is None or len(set(points[0].get("groups") or ())) < FEWEST_PROMPTS:
        return None
    losses = [reader.example_losses(trial.number, trial.selected_at) for trial in order]
    found = compare(np.array(losses), np.array(untuned), np.array(points[0]["targets"]), np.array(points[0]["groups"]))
    return list(found.gain_interval), [order[row].number for row in found.tied if row]


def sentences(study: StudyRecord, verdict: dict[str, Any], loss: float | None) -> list[str]:
    """The verdict in words, but for its warnings. `loss` is the winner's."""
    lines = []
    if verdict["loss_gain_interval"] and study.baseline and loss is not None:
        low, high = verdict["loss_gain_interval"]
        gain = f"{study.baseline['eval_loss'] - loss:.4f} (95% interval {low:.4f} to {high:.4f})"
        doubt = "" if low > 0 else " It is not clearly better than no tuning."
        lines.append(f"Gain in eval_loss over the untuned model: {gain}.{doubt}")
    elif verdict["gain"] is not None:
        lines.append(f"Gain in {verdict['metric']} over the untuned model: {score_text(verdict['gain'])}.")
    if verdict["confirmation"]:
        return lines + confirmation.sentences(verdict["confirmation"], verdict["metric"])
    if verdict["tied"]:
        lines.append(f"On this eval set it cannot be told apart from {confirmation.trials_text(verdict['tied'])}.")
    elif verdict["compared"] > 1:
        lines.append("On this eval set it is clearly ahead of the other complete trials.")
    if study.spec.search:
        lines.append("Each trial ran on one seed. sweeper confirm retrains the best ones on more.")
    return lines
