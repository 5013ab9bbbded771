"""Which searched names mattered, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import optuna
from optuna.trial import FrozenTrial

from sweeper.search.optuna_view import Coding, throwaway_study
from sweeper.search.ranking import RankedTrial, as_reported
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

FEWEST_TRIALS = 8


class Importances(NamedTuple):
    at: float  # the fraction that they were measured at
    trials: int  # how many had got that far
    shares: dict[str, float]  # by searched name


def importances(spec: Spec, records: Sequence[TrialRecord]) -> Importances | None:
    """Returns the importance of each name that all trials have, or None if too few have scores that differ.

    Few trials run to their end, so this takes the last fraction that at least half of them reached.
    """
    trials = as_reported(spec, records)
    shared = {name: span for name, span in spec.space.items() if all(name in trial.params for trial in trials)}
    if not shared:
        return None
    coding = Coding(shared, as_written=False)
    for at in reversed(spec.sweep.evaluate_at):
        rows = _ended_at(at, trials, coding)
        if len(rows) >= max(FEWEST_TRIALS, len(trials) / 2) and len({row.value for row in rows}) > 1:
            return Importances(at, len(rows), _shares(spec, rows))
    return None


def _ended_at(at: float, trials: Sequence[RankedTrial], coding: Coding) -> list[FrozenTrial]:
    """Returns the trials that got as far as `at`, as complete ones with the cost that they had there."""
    rows = []
    for trial in trials:
        params = coding.encode(trial.params)
        cost = trial.standing_as_peer(at)
        if params is not None and cost is not None:
            rows.append(optuna.trial.create_trial(value=cost, params=params, distributions=coding.distributions))
    return rows


def _shares(spec: Spec, rows: Sequence[FrozenTrial]) -> dict[str, float]:
    study = throwaway_study(spec)
    study.add_trials(rows)
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
