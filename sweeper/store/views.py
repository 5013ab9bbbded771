"""Stored trials as every view shows them: their public fields and their ranking."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from sweeper.protocol.messages import Params, State
from sweeper.spec.limits import Limit, breach, excesses
from sweeper.spec.metrics import Objective, dominates
from sweeper.spec.settings import Spec
from sweeper.store.records import Confirmation, HeldOutScores, StudyRecord, TrialRecord, VariantRecord


@dataclass(frozen=True)
class Trial:
    number: int
    state: State
    params: Params
    value: float | None
    eval_loss: float | None
    perplexity: float | None
    metrics: dict[str, float | None]
    eval_tokens: int | None
    progress: float
    selected_at: float | None
    history: list[dict[str, Any]]
    world_size: int | None
    micro_batch_size: int | None
    activation_checkpointing: bool
    packing: bool
    attempts: int
    retry_of: int | None
    seconds: float | None
    tokens_per_second: float | None
    raw_tokens_per_second: float | None
    peak_memory_bytes: int | None
    weights: str | None
    reason: str | None
    error: str | None
    parked: bool = False
    past_limit: str | None = None
    compiled: bool = False

    @property
    def scores(self) -> dict[str, float | None]:
        """Returns all the scores of its selected evaluation."""
        return {**self.metrics, "eval_loss": self.eval_loss, "perplexity": self.perplexity}

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def scores_of(trial: TrialRecord) -> dict[str, Any]:
    """Returns the scores of the trial's selected evaluation.

    A script may report twice at one progress, so the value tells which that was.
    """
    for point in trial.history:
        if point.progress == trial.selected_at and trial.value in point.scores.values():
            return dict(point.scores)
    return {}


def past_limit(study: StudyRecord, trial: TrialRecord) -> str | None:
    """Returns why a trial with a score cannot win, if it is past a limit."""
    if trial.value is None or not (limits := _limits_of(study)):
        return None
    return breach(limits, scores_of(trial), study.variant(trial.variant).baseline)


def was_overruled(study: StudyRecord, trial: TrialRecord) -> bool:
    """Tells whether the trial had a better evaluation than the one that counts."""
    sweep = study.settings["sweep"]
    if sweep["select"] != "best" or trial.value is None:
        return False
    objective = Objective(sweep["metric"], sweep["direction"])
    return min(objective.rank(point.scores) for point in trial.history) < objective.rank(scores_of(trial))


def constraints_of(study: StudyRecord, trial: TrialRecord) -> dict[str, float]:
    """Returns the limits as Optuna takes them: by metric, a number that is above 0 for a trial that cannot win."""
    if trial.value is None or not (limits := _limits_of(study)):
        return {}
    by_name = excesses(limits, scores_of(trial), study.variant(trial.variant).baseline)
    return {name: 1.0 if excess is None else excess for name, excess in by_name.items()}


def _limits_of(study: StudyRecord) -> dict[str, Limit]:
    return {name: Limit(**bounds) for name, bounds in study.settings["sweep"]["limits"].items()}


def view_of(trial: TrialRecord, study: StudyRecord) -> Trial:
    scores = scores_of(trial)
    return Trial(
        number=trial.number,
        state=trial.state,
        params=trial.params,
        value=trial.value,
        eval_loss=scores.get("eval_loss"),
        perplexity=scores.get("perplexity"),
        metrics={name: score for name, score in scores.items() if name not in ("eval_loss", "perplexity")},
        eval_tokens=trial.eval_tokens,
        progress=trial.progress,
        selected_at=trial.selected_at,
        history=[point.to_json() for point in trial.history],
        world_size=trial.world_size,
        micro_batch_size=trial.micro_batch_size,
        activation_checkpointing=trial.activation_checkpointing,
        packing=bool(trial.started and trial.started.packing),
        attempts=trial.attempts,
        retry_of=trial.retry_of,
        seconds=round(trial.seconds, 3) if trial.attempts else None,
        tokens_per_second=trial.latest.get("tokens_per_second"),
        raw_tokens_per_second=trial.latest.get("raw_tokens_per_second"),
        peak_memory_bytes=trial.peak_memory_bytes,
        weights=_kept_weights(study, trial),
        reason=trial.reason,
        error=trial.error,
        parked=trial.parked,
        past_limit=past_limit(study, trial),
        compiled=trial.compiled,
    )


def _kept_weights(study: StudyRecord, trial: TrialRecord) -> str | None:
    weights = study.folder.trial(trial.number).weights
    if trial.state == "complete" and any(weights.glob("*")):
        return str(weights)
    return None


def ranked(spec: Spec, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the complete trials, best first: no other can win."""
    objective = spec.objective

    def rank(trial: TrialRecord) -> tuple[Any, ...]:
        return objective.rank(scores_of(trial) | {objective.metric: trial.value}), trial.number

    return sorted((trial for trial in trials if trial.state == "complete"), key=rank)


def contenders(study: StudyRecord, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the complete trials that are within the limits, best first."""
    return [trial for trial in ranked(study.spec, trials) if not past_limit(study, trial)]


def pareto_front(study: StudyRecord, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the contenders that no other beats on one objective while matching it on the rest."""
    objectives = study.spec.objectives
    order = contenders(study, trials)
    all_costs = [[objective.rank(scores_of(trial))[0] for objective in objectives] for trial in order]
    front: list[list[float]] = []
    for costs in sorted(all_costs):
        if not any(dominates(other, costs) for other in front):
            front.append(costs)
    return [trial for trial, costs in zip(order, all_costs, strict=True) if costs in front]


def best_of_variants(study: StudyRecord, trials: Iterable[TrialRecord]) -> dict[str, TrialRecord]:
    """Returns each variant's best trial by its key. That is within the limits, where the variant has such a trial."""
    order = sorted(ranked(study.spec, trials), key=lambda trial: bool(past_limit(study, trial)))
    return {trial.variant: trial for trial in reversed(order)}


def confirmation_of(study: StudyRecord, trials: Iterable[TrialRecord]) -> Confirmation | None:
    """Returns the result of `confirm`, unless a trial that it never saw has since taken the lead."""
    if study.confirmation is None:
        return None
    finalists = {finalist.number for finalist in study.confirmation.finalists}
    order = [trial.number for trial in contenders(study, trials)]
    if study.confirmation.choice in order and order[0] in finalists:
        return study.confirmation
    return None


def winner_of(study: StudyRecord, trials: Sequence[TrialRecord]) -> TrialRecord | None:
    confirmed = confirmation_of(study, trials)
    for trial in contenders(study, trials):
        if confirmed is None or trial.number == confirmed.choice:
            return trial
    return None


def shown_variant(study: StudyRecord, winner: TrialRecord | None) -> VariantRecord:
    """Returns the variant whose untuned model a view shows. Until there is a winner, only a plain study has one."""
    return study.plain_variant if winner is None else study.variant(winner.variant)


def held_out_scores(study: StudyRecord, number: int) -> HeldOutScores | None:
    """Returns that trial's scores on the test set, unless a metric has changed since."""
    scores = study.test
    if scores is None or scores.trial != number or not scores.scored_with.items() <= study.scored_with.items():
        return None
    return scores


def model_names(variants: Iterable[VariantRecord]) -> list[str]:
    models = [variant.spec.model for variant in variants]
    return list(dict.fromkeys(model.name for model in models if model))


def data_names(variants: Iterable[VariantRecord]) -> list[str]:
    """Returns the paths and the Hub ids of their training data."""
    names = []
    for variant in variants:
        if data := variant.spec.data:
            names += [source if isinstance(source, str) else source.hub for source in data.sources("train")]
    return list(dict.fromkeys(names))


def busy_devices(trials: Iterable[TrialRecord]) -> list[dict[str, Any]]:
    """Returns the devices on which trials run, each with the numbers of those that share it."""
    numbers = defaultdict(list)
    for trial in trials:
        if trial.state == "running":
            numbers[trial.spans[-1].host, trial.spans[-1].devices].append(trial.number)
    return [{"host": host, "devices": devices, "trials": shared} for (host, devices), shared in numbers.items()]


def count_states(trials: Sequence[TrialRecord]) -> dict[str, int]:
    counts = Counter(trial.state for trial in trials)
    return {state: counts[state] for state in get_args(State)}
