"""`init --model --data`: a spec that suits a model, its data and this machine."""

import glob
import json
import math
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.api.data import prepare_data
from sweeper.api.init import hints, objective, rewards
from sweeper.api.init.machine import GPU_BUDGET, gpus_here
from sweeper.api.init.writing import SPEC_FILE, refuse_to_overwrite, study_name, text_of, write_spec
from sweeper.api.plan import plan
from sweeper.data.chat.render import ThinkingOff
from sweeper.data.prepared import Prepared, TrainedLengths
from sweeper.data.summary import Summary
from sweeper.errors import InputError
from sweeper.launchers.devices import Gpu
from sweeper.models import architectures, model_files
from sweeper.models.model_files import ModelFiles
from sweeper.search.auto.priors import prior_learning_rate
from sweeper.session.inputs import located, quiet_libraries
from sweeper.spec import load_spec
from sweeper.spec.objectives import GRPO, OBJECTIVES, SFT
from sweeper.spec.settings import Spec
from sweeper.wording import Say

_FEWEST_STEPS = 30  # in a trial with the largest batch. The first ones are spent on warming up
_IMBALANCE = 10  # times as many rows of one class as of another


@dataclass(frozen=True)
class _Scale:
    """How large a first study is."""

    budget: int  # in full trials
    max_train_examples: int
    max_eval_examples: int


_ON_GPUS = _Scale(budget=GPU_BUDGET, max_train_examples=20_000, max_eval_examples=1000)
_ON_CPU = _Scale(budget=3, max_train_examples=256, max_eval_examples=100)
# A prompt of `grpo` costs a whole group of sampled answers.
_GRPO_ON_GPUS = _Scale(budget=4, max_train_examples=2000, max_eval_examples=256)
_GRPO_ON_CPU = _Scale(budget=2, max_train_examples=64, max_eval_examples=50)


@dataclass(frozen=True)
class _Survey:
    """What a fitted spec is made from."""

    scale: _Scale
    objective: str
    is_guessed: bool  # the objective, from the rows
    has_header: bool
    reward: rewards.FirstReward | None
    hidden_size: int
    parameters: int
    template_switches: list[str]  # of the chat template, which the rows' reasoning needs
    summary: Summary  # of the prepared data
    longest: int  # in tokens
    batch_sizes: list[int]
    needs_all_gpus: bool


def write_fitted(
    folder: Path, model: str, data: str, columns: dict[str, str], asked_objective: str | None = None, say: Say = print
) -> list[Path]:
    """Writes a spec that suits a model, its data and this machine. Each is a Hub id, or a path from where we are."""
    refuse_to_overwrite(folder / SPEC_FILE)
    is_on_hub = re.fullmatch(r"[\w-]+/[\w-]+", data) is not None and not glob.glob(data)  # noqa: PTH207
    source: str | dict[str, str]
    source_in_spec: str | dict[str, str]
    if is_on_hub:
        source = source_in_spec = {"hub": data}
    else:
        source = data
        source_in_spec = os.path.relpath(data, folder)
    gpus = gpus_here()
    if gpus is None:
        say("nvidia-smi fails here, so the spec is sized for the CPU.")
        gpus = []
    survey = _survey(model, source, columns, asked_objective, gpus, say)
    sections = [
        _heading(study_name(Path(data)), gpus),
        _model_section(model, survey),
        _data_section(source_in_spec, columns, survey),
        _metrics_section(survey),
        _train_section(survey),
        _search_section(survey),
        _sweep_section(survey),
        _resources_section(survey),
    ]
    text = "\n".join(text_of(lines) for lines in sections if lines)
    return write_spec(folder, text, survey.reward.files if survey.reward else None)


def _survey(
    model: str,
    source: str | dict[str, str],
    columns: dict[str, str],
    asked_objective: str | None,
    gpus: list[Gpu],
    say: Say,
) -> _Survey:
    """Tokenises the data, and plans the largest trial of the search on one device."""
    is_grpo = asked_objective == GRPO.name
    scale = _GRPO_ON_GPUS if is_grpo else _ON_GPUS
    overrides = []
    if not gpus:
        scale = _GRPO_ON_CPU if is_grpo else _ON_CPU
        overrides.append("resources.devices=cpu")
    with tempfile.TemporaryDirectory() as scratch:
        draft: dict[str, Any] = {"output_dir": scratch, "model": {"name": model}}
        with quiet_libraries():
            spec, files = located(load_spec(draft | {"data": {"train": source}}), None)
            model_files.load_tokenizer(spec.built_in()[0], files, generates=False)
        draft["data"] = {"train": source, "columns": columns}
        try:
            _settle_reading(draft, spec, files, asked_objective, say)
            prepared = _prepared(draft)
        except InputError as error:
            raise InputError(hints.in_error(str(error), draft)) from None
        summary = prepared.read_summary()
        for line in summary.warnings():
            say(hints.in_note(line))
        reward = None
        if is_grpo:
            questions = prepared.questions("eval", scale.max_eval_examples)
            reward = rewards.for_references([question.reference for question in questions])
        batch_sizes = _batch_sizes(min(summary.train.examples, scale.max_train_examples))
        draft["search"] = {"lora_r": [32], "batch_size": [max(batch_sizes)]}
        on_one_device = plan(draft, overrides, longest=TrainedLengths.of(prepared, load_spec(draft)).longest)
    return _Survey(
        scale=scale,
        objective=draft["train"]["objective"],
        is_guessed=asked_objective is None,
        has_header="header" not in draft["data"],
        reward=reward,
        hidden_size=files.hidden_size or 4096,
        parameters=on_one_device["parameters"],
        template_switches=list(draft["model"].get("chat_template_args", ())),
        summary=summary,
        longest=max(summary.train.longest, summary.eval.longest),
        batch_sizes=batch_sizes,
        needs_all_gpus=len(gpus) > 1 and not on_one_device["extremes"][-1]["fits"],
    )


def _settle_reading(
    draft: dict[str, Any], spec: Spec, files: ModelFiles, asked_objective: str | None, say: Say
) -> None:
    """Writes into `draft` what the rows are for, and that their table has no header, if that is so."""
    _, data = spec.with_settings({"data.columns": draft["data"]["columns"]}).built_in()
    with quiet_libraries():
        if not objective.has_header(data):
            draft["data"]["header"] = False
            data = data.with_value("header", False)
        guess = objective.choose(data, architectures.is_encoder(files.config), asked_objective)
    if guess.reason:
        say(f"The objective is {guess.objective}, since {guess.reason}. For another, give --objective.")
    draft["train"] = {"objective": guess.objective}
    if guess.objective == GRPO.name:
        draft["train"]["rewards"] = ["json_valid"]  # any that needs no reference, until those have been seen


def _prepared(draft: dict[str, Any]) -> Prepared:
    """Prepares the data. If the rows have reasoning, it turns that on in `draft`'s chat template."""
    try:
        return prepare_data(draft)
    except InputError as error:
        if not isinstance(error.__cause__, ThinkingOff) or "chat_template_args" in draft["model"]:
            raise
        draft["model"]["chat_template_args"] = {error.__cause__.switch: True}
        return _prepared(draft)


def _batch_sizes(examples: int) -> list[int]:
    if examples >= 1000:
        return [8, 16, 32]
    if examples >= 500:
        return [4, 8, 16]
    return [2, 4, 8]


def _heading(study: str, gpus: list[Gpu]) -> list[str]:
    machine = f"{len(gpus)} x {gpus[0].name}" if gpus else "the CPU"
    commands = f"`sweeper data {SPEC_FILE}` shows the examples, and `sweeper plan {SPEC_FILE}` the memory."
    return [f"# Made for {machine}. {commands}", f"study: {_quoted(study)}"]


def _model_section(model: str, survey: _Survey) -> list[str]:
    if Path(model).is_dir():
        model = str(Path(model).absolute())
    lines = ["model:", f"  name: {_quoted(model)}   # {survey.parameters:,} parameters", "  quantization: nf4"]
    for switch in survey.template_switches:
        lines.append(f"  chat_template_args: {{{switch}: true}}   # the rows have reasoning")
    return lines


def _data_section(source: str | dict[str, str], columns: dict[str, str], survey: _Survey) -> list[str]:
    summary = survey.summary
    rows = f"{summary.rows['train']:,} rows, read as {summary.format}"
    lengths = f"the median example has {summary.train.median:,} tokens, and the longest {survey.longest:,}"
    lines = ["data:", f"  train: {_quoted(source)}   # {rows}; {lengths}"]
    if not survey.has_header:
        lines.append("  header: false   # so the columns count from 0")
    if columns:
        lines.append(f"  columns: {_quoted(columns)}")
    lines.append(f"  eval: auto   # {summary.eval.examples:,} examples are held out to rank the trials")
    if summary.test:
        about_test = f"{summary.test.examples:,} more are kept back to score the winner"
    else:
        about_test = "there are too few rows to hold out a test set: name a file to have the winner scored on it"
    lines.append(f"  test: auto   # {about_test}")
    for split, limit in (("train", survey.scale.max_train_examples), ("eval", survey.scale.max_eval_examples)):
        if summary.splits[split].examples > limit:
            lines.append(f"  max_{split}_examples: {limit}   # a sample keeps trials short")
    return lines


def _metrics_section(survey: _Survey) -> list[str]:
    if survey.reward is None:
        return []
    return ["metrics:", f"  {survey.reward.name}: {survey.reward.entry}"]


def _train_section(survey: _Survey) -> list[str]:
    examples = min(survey.summary.train.examples, survey.scale.max_train_examples)
    steps_per_epoch = math.ceil(examples / max(survey.batch_sizes))
    epochs = math.ceil(_FEWEST_STEPS / steps_per_epoch)
    lines = ["train:"]
    if not survey.is_guessed:
        lines.append(f"  objective: {survey.objective}")
    elif OBJECTIVES[survey.objective] is not SFT:
        lines.append(f"  objective: {survey.objective}   # by the rows")
    if survey.reward:
        lines.append(f"  rewards: {{{survey.reward.name}: 1}}")
    lines.append(f"  epochs: {epochs}   # at least {epochs * steps_per_epoch:,} optimiser steps")
    return lines


def _search_section(survey: _Survey) -> list[str]:
    task = OBJECTIVES[survey.objective]
    rate = prior_learning_rate(survey.hidden_size) * task.learning_rate("lora") / SFT.learning_rate("lora")
    rates = f"{{low: {rate / 6:.1g}, high: {rate * 6:.1g}, log: true}}"
    lines = ["search:", f"  learning_rate: {rates}   # around what suits a model of this width"]
    if task.learns_from_rewards:
        lines.append("  temperature: {low: 0.7, high: 1.2}")
        lines.append("  group_size: [4, 8, 16]   # answers sampled for each prompt")
        lines.append(f"  batch_size: {survey.batch_sizes}   # prompts in one optimiser step, over all devices")
        return lines
    if "beta" in task.settings:
        lines.append("  beta: {low: 0.02, high: 0.5, log: true}")
    else:
        lines.append("  weight_decay: {low: 0.0, high: 0.1}")
    if _has_rare_classes(survey.summary):
        lines.append("  class_weights: [none, balanced]   # some labels are rare, so trials are ranked by macro_f1")
    lines.append("  lora_r: [8, 16, 32]")
    lines.append(f"  batch_size: {survey.batch_sizes}   # examples in one optimiser step, over all devices")
    return lines


def _has_rare_classes(summary: Summary) -> bool:
    counts = (summary.train.classes or {}).values()
    return bool(counts) and max(counts) >= _IMBALANCE * min(counts)


def _sweep_section(survey: _Survey) -> list[str]:
    return [
        "sweep:",
        f"  budget: {survey.scale.budget}   # full trials' worth of training; or device time, such as 12h",
    ]


def _resources_section(survey: _Survey) -> list[str]:
    if survey.needs_all_gpus:
        return ["resources:", "  devices_per_trial: all   # the model is too large for one GPU", "  strategy: layers"]
    return ["resources:", "  devices_per_trial: 1   # trials run side by side", "  strategy: ddp"]


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
