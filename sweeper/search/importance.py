"""Which searched names mattered, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Sequence

import optuna

from sweeper.search import optuna_view
from sweeper.search.trials import Past, standing_at
from sweeper.spec.settings import Spec

FEWEST_TRIALS = 8


def importances(spec: Spec, trials: Sequence[Past]) -> tuple[float, int, dict[str, float]] | None:
    """The fraction that they were measured at, the number of trials, and each name's share.

    Few trials run to their end, so this takes the last fraction that at least half of them reached.
    """
    shared = {name: each for name, each in spec.space.items() if all(name in trial.params for trial in trials)}
    distributions = {name: optuna_view.distribution_of(dimension) for name, dimension in shared.items()}
    for at in reversed(spec.sweep.evaluate_at):
        rows = []
        for trial in trials:
            params = {name: optuna_view.encode(dimension, trial.params[name]) for name, dimension in shared.items()}
            score = standing_at(spec, trial, at) if trial.state != "diverged" else None
            if score is not None and None not in params.values():
                rows.append(optuna.trial.create_trial(value=score, params=params, distributions=distributions))
        if shared and len(rows) >= max(FEWEST_TRIALS, len(trials) / 2) and len({row.value for row in rows}) > 1:
            study = optuna_view.throwaway_study(spec)
            study.add_trials(rows)
            with warnings.catch_warnings(action="ignore"):
                evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
                return at, len(rows), optuna.importance.get_param_importances(study, evaluator=evaluator)
    return None
