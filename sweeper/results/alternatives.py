"""What a study has beside its winner: each variant at its best, trials past a limit, and a tied trial to prefer."""

from collections.abc import Sequence
from dataclasses import replace

from sweeper.errors import InputError, suggest
from sweeper.results.confirmation import trials_text
from sweeper.results.verdict import VariantStanding
from sweeper.spec.metrics import Objective, direction_of
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import best_of_variants, past_limit, scores_of
from sweeper.wording import score_text

SIZES = ("seconds", "parameters", "trainable_parameters")
_MOST_EXPLAINED = 3  # of the better trials that are past a limit


def variant_standings(
    study: StudyRecord, trials: Sequence[TrialRecord], leaders: Sequence[int] | None
) -> list[VariantStanding]:
    """Returns how each variant did, best first. `leaders` are the winner and those tied with it, if that is known."""
    spec = study.spec
    if spec.is_plain:  # there is nothing to tell apart
        return []
    labels = {key: record.label for key, record in study.variants_for(spec).items()}
    labels |= {variant.key: variant.label for variant in spec.variants}
    best_trials = best_of_variants(study, trials)
    standings = []
    for key, label in labels.items():
        standing = VariantStanding(
            label=label,
            trials=sum(trial.variant == key for trial in trials),
            baseline=study.variant(key).baseline,
            parameters=study.variant(key).parameters,
            fault=study.faults.get(key),
        )
        if best := best_trials.get(key):
            tied = None if leaders is None else best.number in leaders
            why_barred = past_limit(study, best)
            standing = replace(standing, best=best.number, value=best.value, past_limit=why_barred, tied=tied)
        standings.append(standing)
    return sorted(standings, key=lambda standing: _rank(spec.objective, standing))


def _rank(objective: Objective, standing: VariantStanding) -> tuple[bool, bool, float]:
    """Puts variants without a complete trial last, and those past a limit just before them."""
    return standing.best is None, bool(standing.past_limit), objective.cost(standing.value or 0)


def limit_warnings(study: StudyRecord, trials: Sequence[TrialRecord], winner: TrialRecord) -> list[str]:
    """Returns what `sweep.limits` has cost: better trials that cannot win, and the weights of a script's winner."""
    return _better_but_barred(study, trials, winner) + _weights_past_limit(study, winner)


def _better_but_barred(study: StudyRecord, trials: Sequence[TrialRecord], winner: TrialRecord) -> list[str]:
    objective = study.spec.objective
    barred = []
    for trial in trials:
        is_better = trial.value is not None and objective.better(trial.value, winner.value or 0)
        if is_better and past_limit(study, trial):
            barred.append(trial)
    barred.sort(key=lambda trial: objective.cost(trial.value or 0))

    lines = []
    for trial in barred[:_MOST_EXPLAINED]:
        lines.append(
            f"Trial {trial.number} has a better {objective.metric}, {score_text(trial.value)}, but cannot win: "
            f"{past_limit(study, trial)}."
        )
    if others := [trial.number for trial in barred[_MOST_EXPLAINED:]]:
        lines.append(f"The same goes for {trials_text(others)}.")
    return lines


def _weights_past_limit(study: StudyRecord, winner: TrialRecord) -> list[str]:
    folder = study.folder.trial(winner.number)
    if not folder.past_limit.exists() or folder.weights.exists():
        return []
    return [
        f"Trial {winner.number} has no weights. Its script went on to a better {study.spec.sweep.metric} past a limit, "
        f"and what it saved is in {folder.past_limit}. To keep the weights within the limits, a script must save "
        "before each report_metrics."
    ]


def preferred(study: StudyRecord, leaders: Sequence[TrialRecord], name: str) -> TrialRecord:
    """Returns the one of `leaders` that is best on `name`, which is a metric or a size. Of equals, it is the first."""
    known = [*SIZES, *scores_of(leaders[0])]
    if name not in known:
        raise InputError(f"Cannot prefer {name}. {suggest(name, known)}")
    direction = direction_in(study.spec, name)
    if direction is None:
        raise InputError(f"Is a higher or a lower {name} better? Give it a direction in the spec.")
    objective = Objective(name, direction)

    def cost(trial: TrialRecord) -> float:
        return objective.rank(_sizes(study, trial) | scores_of(trial))[0]

    return min(leaders, key=cost)


def direction_in(spec: Spec, name: str) -> str | None:
    """Returns which way `name` is better: as the spec says, or else as its kind or its name tells."""
    if name in SIZES:
        return "minimize"
    directions = {objective.metric: objective.direction for objective in spec.objectives}
    if name in directions:
        return directions[name]
    measure = spec.measures.get(name)
    if measure and measure.known_direction:
        return measure.known_direction
    return direction_of(name)


def _sizes(study: StudyRecord, trial: TrialRecord) -> dict[str, float | None]:
    return {
        "seconds": (trial.seconds - trial.lost_seconds) / (trial.progress or 1),
        "parameters": study.variant(trial.variant).parameters,
        "trainable_parameters": trial.started.trainable_parameters if trial.started else None,
    }
