"""Converts a W&B sweep file into a spec that runs the same script. Its commands are those of wandb 0.32's agent."""

import json
import math

from pydantic import TypeAdapter

from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.wandb.command import carry_command
from sweeper.spec.loading import wandb_space
from sweeper.spec.loading.defaults import takes_integers
from sweeper.spec.loading.document import dotted
from sweeper.spec.loading.wandb_space import Parameter
from sweeper.spec.settings import Sweep
from sweeper.spec.space import Dimension, size_of
from sweeper.spec.values import Count


def convert(draft: Draft, config: Config) -> None:
    _metric(draft, config)
    parameters = _search(draft, config)
    carry_command(draft, config, parameters)
    _method(draft, config, parameters)
    _early_termination(draft, config)
    draft.set("study", config.text("name"))
    draft.set("wandb.project", config.text("project"))
    draft.set("wandb.entity", config.text("entity"))
    draft.lose_unread(config, harmless="description")


def _metric(draft: Draft, config: Config) -> None:
    metric = config.section("metric")
    name = metric.text("name")
    if name is None:
        name = Sweep().metric
        draft.assume(f"The sweep names no metric, so {name} ranks the trials. See sweep.metric.")
    goal = metric.text("goal", "minimize").lower()
    if goal not in ("minimize", "maximize"):
        raise metric.error("goal", "must be minimize or maximize.")
    if metric.has("name") and not metric.has("goal"):
        draft.assume(f"{metric.label('goal')} is not set, so as in W&B, a lower {name} is better.")
    draft.set("sweep.metric", name)
    draft.set("sweep.direction", goal)
    draft.lose_unread(metric)
    argument = f"{name}=value" if name.isidentifier() else f"**{{{json.dumps(name, ensure_ascii=False)}: value}}"
    draft.to_do.append(
        f"Call sweeper.report_metrics(progress, {argument}) where it logs that metric, since sweeper does not read "
        "wandb.log. progress is the share of training done, from 0 to 1. Stop training when the call returns False."
    )
    draft.set("sweep.select", "last", "as in W&B, a trial's score is its last value; or best")


def _search(draft: Draft, config: Config) -> list[Parameter]:
    """Sets the search space, and returns the parameters that it was made from."""
    section = config.section("parameters")
    if not section.values:
        raise config.error("parameters", "is missing. Add it: the hyperparameters to search.")
    written = config.with_yaml_1_1_switches("parameters")
    parameters = list(wandb_space.parameters_in(written, config.document, section.key))
    for parameter in parameters:
        if f"search.{parameter.name}" in draft.settings:
            raise parameter.error(f"is a second parameter with the name {parameter.name}. Rename one.")
        translation = wandb_space.translate(parameter)
        draft.set(f"search.{parameter.name}", translation.dimension)
        label = f"{config.document.where(parameter.key)}: {dotted(parameter.key)}"
        if translation.remark:
            draft.assume(f"{label}: {translation.remark}")
        if translation.difference:
            draft.lost.append(f"{label}: {translation.difference}")
    return parameters


def _method(draft: Draft, config: Config, parameters: list[Parameter]) -> None:
    method = config.required("method", "grid, random or bayes").lower()
    if method not in wandb_space.SAMPLERS:
        raise config.error("method", "must be grid, random or bayes.")
    draft.set("sweep.sampler", wandb_space.SAMPLERS[method], "Bayesian optimisation" if method == "bayes" else None)
    run_cap = config.get("run_cap", Count)
    if method == "grid":
        points = math.prod(_grid_size(draft, parameter) for parameter in parameters)
        draft.set("sweep.trials", min(points, run_cap or points), f"of the grid's {points:,} points")
    elif run_cap:
        draft.set("sweep.trials", run_cap)
    else:
        trials = Sweep().trials
        draft.set("sweep.trials", trials)
        draft.assume(f"The sweep has no run_cap, so the study ends after {trials} trials. See sweep.trials.")


def _grid_size(draft: Draft, parameter: Parameter) -> int:
    written = draft.settings[f"search.{parameter.name}"]
    if isinstance(written, list):
        return len(written)
    bounds = {"integer": takes_integers(parameter.name, written)} | written
    size = size_of(TypeAdapter(Dimension).validate_python(bounds))
    if size == math.inf:
        raise parameter.error("is continuous, so a grid cannot cover it. List its values, or change method.")
    return int(size)


def _early_termination(draft: Draft, config: Config) -> None:
    rule = config.section("early_terminate")
    if not rule.values:
        draft.set("sweep.pruner", "none", "the sweep has no early_terminate; auto stops poor trials early")
        return
    if rule.text("type", "hyperband").lower() == "hyperband":
        draft.set("sweep.pruner", "hyperband")
    else:
        draft.set("sweep.pruner", "auto")
        draft.lose(rule, "type", "sweeper has no such rule, and stops trials by its own.")
    for name in rule.unread(harmless=None, neutral={}):
        draft.lose(rule, name, "trials are judged at the shares of their training in sweep.evaluate_at.")
