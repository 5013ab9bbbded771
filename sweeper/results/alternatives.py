"""What else a study shows beside its winner: each variant at its best, the Pareto front, and who broke a limit."""

from collections.abc import Sequence
from typing import Any

from sweeper.errors import InputError, suggest
from sweeper.results.confirmation import trials_text
from sweeper.spec.metrics import Objective, direction_of
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import best_of_variants, past_limit, scores_of
from sweeper.wording import score_text

SIZES = ("seconds", "parameters", "trainable_parameters")


def of_variants(
    study: StudyRecord, trials: Sequence[TrialRecord], equals: Sequence[int] | None
) -> list[dict[str, Any]]:
    """Best first. `equals` are the winner and those tied with it, if that is known."""
    spec = study.spec
    if spec.is_plain:  # there is nothing to tell apart
        return []
    labels = {key: record.label for key, record in study.variants_for(spec).items()}
    labels |= {variant.key: variant.label for variant in spec.variants}
    best, found = best_of_variants(study, trials), []
    for key, label in labels.items():
        trial = best.get(key)
        found.append(
            {
                "variant": label,
                "trials": sum(each.variant == key for each in trials),
                "best": trial and trial.number,
                "value": trial and trial.value,
                "past_limit": trial and past_limit(study, trial),
                "tied": None if trial is None or equals is None else trial.number in equals,
                "baseline": study.variant(key).baseline,
                "parameters": study.variant(key).parameters,
                "fault": study.faults.get(key),
            }
        )
    return sorted(
        found,
        key=lambda each: (each["best"] is None, bool(each["past_limit"]), spec.objective.cost(each["value"] or 0)),
    )


def variant_lines(verdict: dict[str, Any]) -> list[str]:
    lines, metric = ["Each variant at its own best:"] * bool(verdict["variants"]), verdict["metric"]
    for each in verdict["variants"]:
        untuned = f" (untuned: {score_text(each['baseline'].get(metric))})" if each["baseline"] else ""
        if each["best"] is None:
            how = (
                f"left out: {each['fault'].splitlines()[0]}"
                if each["fault"]
                else f"no complete trial among its {each['trials']}{untuned}"
            )
        else:
            standing = {True: ", tied with the winner", False: ", clearly behind", None: ""}[each["tied"]]
            standing = (
                ", the winner"
                if each["best"] == verdict["winner"]
                else ", past a limit"
                if each["past_limit"]
                else standing
            )
            how = f"{metric} {score_text(each['value'])}{untuned} in trial {each['best']}{standing}"
        lines.append(f"  {each['variant']}: {how}")
    return lines


def front_lines(study: StudyRecord, front: Sequence[TrialRecord]) -> list[str]:
    names = [each.metric for each in study.spec.objectives]
    lines = [
        f"No other trial is as good on all of {', '.join(names)} as {trials_text([each.number for each in front])}:"
    ]
    for trial in front[:12]:
        scores = ", ".join(f"{name} {score_text(scores_of(trial).get(name))}" for name in names)
        lines.append(f"  trial {trial.number}: {scores}")
    return lines if names[1:] else []


def limit_lines(study: StudyRecord, trials: Sequence[TrialRecord], winner: TrialRecord) -> list[str]:
    objective = study.spec.objective
    ahead = (trial for trial in trials if trial.value is not None and objective.better(trial.value, winner.value or 0))
    barred = sorted(
        ((trial, why) for trial in ahead if (why := past_limit(study, trial))),
        key=lambda each: objective.cost(each[0].value or 0),
    )
    lines = [
        f"Trial {trial.number} has a better {objective.metric}, {score_text(trial.value)}, but cannot win: {why}."
        for trial, why in barred[:3]
    ]
    if barred[3:]:
        lines.append(f"The same goes for {trials_text([trial.number for trial, _ in barred[3:]])}.")
    folder = study.folder.trial(winner.number)
    if folder.past_limit.exists() and not folder.weights.exists():
        lines.append(
            f"Trial {winner.number} has no weights. Its script went on to a better {objective.metric} past a limit, "
            f"and what it saved is in {folder.past_limit}. To keep the weights within the limits, a script must save "
            "before each report_metrics."
        )
    return lines


def preferred(study: StudyRecord, equals: Sequence[TrialRecord], name: str) -> TrialRecord:
    """The best of them on `name`, or else the first."""
    spec, known = study.spec, [*SIZES, *scores_of(equals[0])]
    if name not in known:
        raise InputError(f"Cannot prefer {name}. {suggest(name, known)}")
    directions = {each: own.direction or (own.kind and direction_of(own.kind)) for each, own in spec.measures.items()}
    directions |= {each.metric: each.direction for each in spec.objectives} | dict.fromkeys(SIZES, "minimize")
    if (direction := directions.get(name) or direction_of(name)) is None:
        raise InputError(f"Is a higher or a lower {name} better? Give it a direction in the spec.")

    def cost(trial: TrialRecord) -> float:
        sizes = {
            "seconds": (trial.seconds - trial.lost_seconds) / (trial.progress or 1),
            "parameters": study.variant(trial.variant).parameters,
            "trainable_parameters": trial.started.trainable_parameters if trial.started else None,
        }
        return Objective(name, direction).rank(sizes | scores_of(trial))[0]

    return min(equals, key=cost)
