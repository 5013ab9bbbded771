"""Applies and checks what `train.objective` implies for the other sections."""

from sweeper.spec.loading.document import Document, Key
from sweeper.spec.loading.variants import spaces
from sweeper.spec.metrics import METRICS
from sweeper.spec.objectives import FORMATS, OBJECTIVES, SFT, SPECIFIC_SETTINGS, RowKind, TrainingObjective
from sweeper.spec.settings import Data, Measure, Spec

_PAIR_ROLES = {
    "chosen", "rejected", "ranked", "scores", "ranks", "answer_a", "answer_b", "score_a", "score_b", "winner",
    "winner_from_0", "winner_from_1", "margin",
}  # fmt: skip
_ROLES: dict[RowKind, set[str]] = {"pairs": _PAIR_ROLES, "labels": {"label", "text_pair"}}
_TOKENIZER_SETTINGS = {"model.name", "model.revision", "model.adapter", "model.added_tokens"}
_TRAINING_LOSSES = ("loss", "train_loss", "dpo_loss", "orpo_loss", "ipo_loss", "eval_dpo_loss", "preference_loss")


def settle(document: Document) -> None:
    """Sets the default of `sweep.metric`, where that is not the eval loss."""
    task = OBJECTIVES.get(str(document.get("train", "objective")), SFT)
    metric = task.default_metric
    tokenizers_may_differ = any(space.keys() & _TOKENIZER_SETTINGS for _, space in spaces(document))
    if task is SFT and document.get("command") is None and tokenizers_may_differ:
        metric = "bits_per_byte"  # a loss per token cannot be compared between tokenizers
    if "class_weights" in task.settings and _may_weight_classes(document):
        metric = "macro_f1"  # the eval loss is not weighted, and would favour the trials that neglect rare classes
    sweep = document.values.get("sweep", {})
    if metric != SFT.default_metric and isinstance(sweep, dict):
        document.values["sweep"] = {"metric": metric} | sweep


def _may_weight_classes(document: Document) -> bool:
    is_searched = any("class_weights" in space for _, space in spaces(document))
    return is_searched or document.get("train", "class_weights") == "balanced"


def check(spec: Spec, document: Document) -> None:
    """Refuses the hyperparameters, metrics and data settings that do not suit the training objective."""
    task = spec.train.task
    model, data = spec.built_in()
    _check_hyperparameters(task, document)
    _check_ranking(spec, document)
    for name in spec.metrics:
        if name in task.metrics:
            reason = f"objective: {task.name} reports {name} itself. Choose another name."
            raise document.error(("metrics", name), reason)
    for name, measure in spec.measures.items():
        if fault := _measure_fault(task, name, measure):
            key: Key = ("metrics", name) if name in spec.metrics else ("sweep", "metric")
            raise document.error(key, fault)
    _check_format(task, data, document)
    _check_roles(task, data, document)
    _check_data_settings(task, data, document)
    dora = spec.search.get("use_dora", [spec.train.use_dora])
    if model.adapter and isinstance(dora, list) and True in dora:
        raise document.error(("model", "adapter"), "use_dora cannot be joined with another adapter. Turn it off.")


def _check_hyperparameters(task: TrainingObjective, document: Document) -> None:
    for section in ("train", "search"):
        for name in SPECIFIC_SETTINGS:
            if document.get(section, name) is not None and name not in task.settings:
                others = " or ".join(other.name for other in OBJECTIVES.values() if name in other.settings)
                why = f"{name} has no effect with objective: {task.name}. Remove it, or set train.objective: {others}."
                raise document.error((section, name), why)


def _check_ranking(spec: Spec, document: Document) -> None:
    task = spec.train.task
    ranked_by = {spec.sweep.metric, *spec.sweep.other_metrics} - spec.metrics.keys()
    if task.needs_reference and ranked_by.intersection(_TRAINING_LOSSES):
        raise document.error(
            ("sweep", "metric"),
            f"trials cannot be ranked by the {task.name.upper()} loss: its scale changes with beta, so it would pick "
            "a beta and not a model. Use preference_accuracy, preference_margin, or a metric on generated text.",
        )
    if task.learns_from_rewards and any(name.startswith("train") and name not in spec.metrics for name in ranked_by):
        raise document.error(
            ("sweep", "metric"),
            "trials cannot be ranked by a number from training: its scale changes with the temperature. The metric "
            "reward is the same sum, on greedy answers to the eval prompts.",
        )
    if task.has_head and "perplexity" in (*ranked_by, *spec.sweep.limits):
        raise document.error(("sweep", "metric"), f"a {task.name} model has no perplexity. Use eval_loss.")


def _measure_fault(task: TrainingObjective, name: str, measure: Measure) -> str | None:
    """Returns why the metric cannot be computed under this training objective, or None if it can."""
    if measure.kind not in METRICS and not measure.scorer:
        return None  # `metrics.check` refuses an unknown name
    if measure.needs == "outputs" and name not in task.metrics:
        return _reported_elsewhere(task, name)
    needs_text = measure.needs == "data" or (measure.needs == "answers" and task.rows == "pairs")
    if task.has_head and needs_text:
        return f"{name} needs a model that generates text, and a {task.name} model does not."
    return None


def _reported_elsewhere(task: TrainingObjective, name: str) -> str:
    others = " or ".join(other.name for other in OBJECTIVES.values() if name in other.metrics)
    message = f"{name} is reported only with train.objective: {others}."
    if name == "accuracy" and not task.has_head:
        message += " For generated answers, use exact_match."
    return message


def _objectives_for(rows: RowKind) -> str:
    """Names the training objectives that take this kind of row."""
    return " or ".join(task.name for task in OBJECTIVES.values() if task.rows == rows)


def _check_format(task: TrainingObjective, data: Data, document: Document) -> None:
    if data.format in ("auto", *FORMATS[task.rows]):
        return
    rows = next(rows for rows in FORMATS if data.format in FORMATS[rows])
    raise document.error(
        ("data", "format"),
        f"objective: {task.name} does not take format: {data.format}. Set train.objective: {_objectives_for(rows)}, "
        "or leave the format out.",
    )


def _check_roles(task: TrainingObjective, data: Data, document: Document) -> None:
    """Refuses a role in `data.columns` or `data.template` that only another kind of row has."""
    for section, named_roles in (("columns", data.columns), ("template", data.template or {})):
        for rows, roles in _ROLES.items():
            used = roles.intersection(named_roles)
            if used and rows != task.rows:
                raise document.error(("data", section), f"{min(used)} needs train.objective: {_objectives_for(rows)}.")


def _check_data_settings(task: TrainingObjective, data: Data, document: Document) -> None:
    if task is SFT:
        return
    unused = ["loss_on"]
    if task.rows == "labels":
        unused = ["system", "max_prompt_length", "max_completion_length", "loss_on"]
    for name in unused:
        if getattr(data, name) not in (None, "auto"):
            raise document.error(("data", name), f"data.{name} has no effect with objective: {task.name}. Remove it.")
    if task.learns_from_rewards and data.max_completion_length:
        reason = "data.max_completion_length bounds no sampled answer. Write sweep.generation.max_new_tokens."
        raise document.error(("data", "max_completion_length"), reason)
    if data.too_long == "split":
        raise document.error(("data", "too_long"), "too_long: split is for plain text only. Use truncate or drop.")
