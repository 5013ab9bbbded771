"""What `train.objective` implies for the other sections."""

from sweeper.spec.loading.document import Document, Key
from sweeper.spec.loading.variants import spaces
from sweeper.spec.metrics import METRICS
from sweeper.spec.objectives import FORMATS, OBJECTIVES, OWN_SETTINGS, SFT, RowKind
from sweeper.spec.settings import Spec

_ROLES: dict[RowKind, set[str]] = {"pairs": {"chosen", "rejected"}, "labels": {"label", "text_pair"}}
_TOKENIZER = {"model.name", "model.revision", "model.adapter", "model.added_tokens"}
_TRAINING_LOSSES = ("loss", "train_loss", "dpo_loss", "orpo_loss", "ipo_loss", "eval_dpo_loss", "preference_loss")


def settle(document: Document) -> None:
    name, sweep = document.get("train", "objective"), document.values.get("sweep", {})
    task, searched = OBJECTIVES.get(str(name), SFT), {each for _, space in spaces(document) for each in space}
    tokenizers_may_differ = task is SFT and document.get("command") is None and searched & _TOKENIZER
    metric = "bits_per_byte" if tokenizers_may_differ else task.default_metric
    if metric != SFT.default_metric and isinstance(sweep, dict):
        document.values["sweep"] = {"metric": metric} | sweep


def check(spec: Spec, document: Document) -> None:
    task = spec.train.task
    for section in ("train", "search"):
        for name in OWN_SETTINGS:
            if document.get(section, name) is not None and name not in task.settings:
                others = " or ".join(each.name for each in OBJECTIVES.values() if name in each.settings)
                why = f"{name} has no effect with objective: {task.name}. Remove it, or set train.objective: {others}."
                raise document.error((section, name), why)
    _check_metrics(spec, document)
    _check_data(spec, document)
    dora = spec.search.get("use_dora", [spec.train.use_dora])
    if spec.built_in()[0].adapter and isinstance(dora, list) and True in dora:
        raise document.error(("model", "adapter"), "use_dora cannot be joined with another adapter. Turn it off.")


def _check_metrics(spec: Spec, document: Document) -> None:
    task, ranking = spec.train.task, {spec.sweep.metric, *spec.sweep.other_metrics} - spec.metrics.keys()
    if task.needs_reference and ranking & {*_TRAINING_LOSSES}:
        raise document.error(
            ("sweep", "metric"),
            f"trials cannot be ranked by the {task.name.upper()} loss: its scale changes with beta, so it would pick "
            "a beta and not a model. Use preference_accuracy, preference_margin, or a metric on generated text.",
        )
    if task.has_head and "perplexity" in (*ranking, *spec.sweep.limits):
        raise document.error(("sweep", "metric"), f"a {task.name} model has no perplexity. Use eval_loss.")
    for name in spec.metrics.keys() & {*task.metrics}:
        raise document.error(("metrics", name), f"objective: {task.name} reports {name} itself. Choose another name.")
    for name, measure in spec.measures.items():
        key: Key = ("metrics", name) if name in spec.metrics else ("sweep", "metric")
        needs = METRICS[measure.kind].needs if measure.kind in METRICS else "answers" if measure.scorer else None
        if needs == "outputs" and name not in task.metrics:
            others = " or ".join(each.name for each in OBJECTIVES.values() if name in each.metrics)
            hint = " For generated answers, use exact_match." * (name == "accuracy" and not task.has_head)
            raise document.error(key, f"{name} is reported only with train.objective: {others}.{hint}")
        if task.has_head and (needs == "data" or (needs == "answers" and task.rows == "pairs")):
            raise document.error(key, f"{name} needs a model that generates text, and a {task.name} model does not.")


def _check_data(spec: Spec, document: Document) -> None:
    task, data = spec.train.task, spec.built_in()[1]

    def takers(rows: RowKind) -> str:
        return " or ".join(each.name for each in OBJECTIVES.values() if each.rows == rows)

    if data.format not in ("auto", *FORMATS[task.rows]):
        rows = next(rows for rows in FORMATS if data.format in FORMATS[rows])
        raise document.error(
            ("data", "format"),
            f"objective: {task.name} does not take format: {data.format}. Set train.objective: {takers(rows)}, "
            "or leave the format out.",
        )
    for section, named in (("columns", data.columns), ("template", data.template or {})):
        for rows, roles in _ROLES.items():
            if rows != task.rows and (found := sorted(roles & {*named})):
                raise document.error(("data", section), f"{found[0]} needs train.objective: {takers(rows)}.")
    unused = ["system", "max_prompt_length", "max_completion_length"] if task.rows == "labels" else []
    for name in [*unused, "loss_on"] if task is not SFT else ():
        if getattr(data, name) not in (None, "auto"):
            raise document.error(("data", name), f"data.{name} has no effect with objective: {task.name}. Remove it.")
    if task is not SFT and data.too_long == "split":
        raise document.error(("data", "too_long"), "too_long: split is for plain text only. Use truncate or drop.")
