"""`init`: writes a spec that runs as it is: the quickstart, one fitted to a model and its data, or a converted one.

The quickstart needs none of the heavier packages, so the other two import them where they use them.
"""

import functools
import glob
import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import regex

from sweeper.errors import InputError
from sweeper.spec.loading import load_with_folder
from sweeper.spec.objectives import OBJECTIVES, SFT
from sweeper.spec.reference import json_schema
from sweeper.wording import Say

if TYPE_CHECKING:
    from sweeper.data.summary import Summary
    from sweeper.launchers.devices import Gpu
    from sweeper.models.model_files import ModelFiles

_QUICKSTART = files("sweeper") / "quickstart"
_QUICKSTART_DATA = "orders.jsonl"
_SPEC_FILE = "sweep.yaml"
_SCHEMA_FILE = "sweep.schema.json"
_FEWEST_STEPS = 30  # in a trial with the largest batch. The first ones are spent on warming up


@dataclass(frozen=True)
class _Scale:
    """How large a first study is."""

    budget: int  # in full trials
    max_train_examples: int
    max_eval_examples: int


_ON_GPUS = _Scale(budget=8, max_train_examples=20_000, max_eval_examples=1000)
_ON_CPU = _Scale(budget=3, max_train_examples=256, max_eval_examples=100)


def write_quickstart(folder: Path) -> list[Path]:
    """Writes the packaged spec and its data, and returns their paths."""
    spec = (_QUICKSTART / _SPEC_FILE).read_text(encoding="utf-8")
    rows = (_QUICKSTART / _QUICKSTART_DATA).read_text(encoding="utf-8")
    return _write_spec(folder, spec, other_files={_QUICKSTART_DATA: rows})


def write_fitted(folder: Path, model: str, data: str, columns: dict[str, str], say: Say = print) -> list[Path]:
    """Writes a spec that suits a model, its data and this machine. Each is a Hub id, or a path from where we are."""
    _refuse_to_overwrite(folder / _SPEC_FILE)
    is_on_hub = re.fullmatch(r"[\w-]+/[\w-]+", data) is not None and not glob.glob(data)  # noqa: PTH207
    source: str | dict[str, str]
    source_in_spec: str | dict[str, str]
    if is_on_hub:
        source = source_in_spec = {"hub": data}
    else:
        source = data
        source_in_spec = os.path.relpath(data, folder)
    gpus = _visible_gpus()
    if gpus is None:
        say("nvidia-smi fails here, so the spec is sized for the CPU.")
        gpus = []
    survey = _survey(model, source, columns, gpus, say)
    sections = [
        _heading(_study_name(Path(data)), gpus),
        _model_section(model, survey),
        _data_section(source_in_spec, columns, survey),
        _train_section(survey),
        _search_section(survey),
        _sweep_section(survey),
        _resources_section(survey),
    ]
    return _write_spec(folder, "\n".join(_text_of(lines) for lines in sections))


def write_converted(
    folder: Path, file: Path, gpus: int | None = None, objective: str | None = None, say: Say = print
) -> list[Path]:
    """Writes a spec whose first trial is another tool's config, with a search around it.

    `gpus` is how many the config ran on, and `objective` the trainer that a TRL config is for.
    """
    from sweeper.importers import importer_for
    from sweeper.importers.config import Config
    from sweeper.importers.draft import Draft
    from sweeper.importers.local_data import LocalData
    from sweeper.importers.search_space import search_around
    from sweeper.importers.spec_text import report_lines, spec_text

    config = Config.read(file)
    importer = importer_for(config, objective)
    _refuse_to_overwrite(folder / _SPEC_FILE)
    gpu_count, how_known = _gpus_of_config(gpus)
    data = LocalData(example_lengths=functools.partial(_example_lengths, say=say))
    draft = Draft(gpus=gpu_count, requested_objective=objective, data=data)
    importer.convert(draft, config)
    draft.assumed.insert(0, f"batch_size was {draft.batch_size}: {draft.remarks['train.batch_size']}, {how_known}")
    draft.set("study", _study_name(file))
    search_around(draft, budget=_ON_GPUS.budget)
    try:
        load_with_folder(draft.nested(), inputs=False)
    except InputError as error:
        raise InputError(f"{file} has settings that cannot work together here.\n{error}") from None
    report = report_lines(draft, headline=f"The first trial is {file}, a config for {importer.tool}.")
    comment = _text_of([f"# {line}" for line in report])
    written = _write_spec(folder, comment + spec_text(draft, folder))
    for line in report:
        say(line)
    return written


def _gpus_of_config(given: int | None) -> tuple[int, str]:
    """Returns how many GPUs a config is taken to have run on, and the end of a sentence that says why."""
    if given:
        return given, "as --gpus says."
    hint = "If it ran on another number, give --gpus N."
    if visible := _visible_gpus():
        return len(visible), f"as on this machine. {hint}"
    return 1, f"since none is visible here. {hint}"


def _example_lengths(spec: dict[str, Any], say: Say) -> list[int]:
    """Tokenises the data as the study will. This fetches the tokenizer and any Hub dataset, but no weights."""
    from sweeper.api.data import prepare_data

    say("Tokenising the data, to count the examples in a packed step.")
    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare_data(spec | {"output_dir": scratch})
        return list(prepared.split("train").lengths.tolist())


@dataclass(frozen=True)
class _Survey:
    """What a fitted spec is made from."""

    scale: _Scale
    objective: str
    hidden_size: int
    parameters: int
    template_switches: list[str]  # of the chat template, which the rows' reasoning needs
    summary: "Summary"  # of the prepared data
    longest: int  # in tokens
    batch_sizes: list[int]
    needs_all_gpus: bool


def _survey(model: str, source: str | dict[str, str], columns: dict[str, str], gpus: list["Gpu"], say: Say) -> _Survey:
    """Tokenises the data, and plans the largest trial of the search on one device."""
    from sweeper.api.plan import plan

    scale = _ON_GPUS
    overrides = []
    if not gpus:
        scale = _ON_CPU
        overrides.append("resources.devices=cpu")
    with tempfile.TemporaryDirectory() as scratch:
        draft: dict[str, Any] = {"output_dir": scratch, "model": {"name": model}}
        objective, model_files = _likely_objective(draft | {"data": {"train": source}}, columns)
        draft["train"] = {"objective": objective}
        draft["data"] = {"train": source, "columns": columns}
        summary = _summary_of(draft)
        for line in summary.warnings():
            say(line)
        longest = max(summary.train.longest, summary.eval.longest)
        batch_sizes = _batch_sizes(min(summary.train.examples, scale.max_train_examples))
        draft["search"] = {"lora_r": [32], "batch_size": [max(batch_sizes)]}
        on_one_device = plan(draft, overrides, longest=longest)
    return _Survey(
        scale=scale,
        objective=objective,
        hidden_size=model_files.hidden_size or 4096,
        parameters=on_one_device["parameters"],
        template_switches=list(draft["model"].get("chat_template_args", ())),
        summary=summary,
        longest=longest,
        batch_sizes=batch_sizes,
        needs_all_gpus=len(gpus) > 1 and not on_one_device["extremes"][-1]["fits"],
    )


def _likely_objective(draft: dict[str, Any], columns: dict[str, str]) -> tuple[str, "ModelFiles"]:
    """Returns the objective that the first row's columns suggest, and the model's files."""
    from sweeper.data.readers.sources import read_source
    from sweeper.data.rows import formats
    from sweeper.models import architectures, model_files
    from sweeper.session.inputs import located, quiet_libraries
    from sweeper.spec import load_spec

    with quiet_libraries():
        spec, files_of_model = located(load_spec(draft), None)
        model, data = spec.with_settings({"data.columns": columns}).built_in()
        parsers = [formats.RowParser(data, task=task) for task in OBJECTIVES.values()]

        def recognises(names: Sequence[str]) -> bool:
            return any(parser.recognises(names) for parser in parsers)

        rows = itertools.chain.from_iterable(read_source(data.sources("train")[0], "train", recognises))
        first_row = next(rows, None)
        names = list(first_row.fields) if first_row is not None else []
        model_files.load_tokenizer(model, files_of_model, generates=False)
        is_encoder = architectures.is_encoder(files_of_model.config)
        return formats.objective_for(names, data, is_encoder), files_of_model


def _summary_of(draft: dict[str, Any]) -> "Summary":
    """Prepares the data. If the rows have reasoning, it turns that on in `draft`'s chat template."""
    from sweeper.api.data import prepare_data
    from sweeper.data.chat.render import ThinkingOff

    try:
        return prepare_data(draft).read_summary()
    except InputError as error:
        if not isinstance(error.__cause__, ThinkingOff) or "chat_template_args" in draft["model"]:
            raise
        draft["model"]["chat_template_args"] = {error.__cause__.switch: True}
        return _summary_of(draft)


def _batch_sizes(examples: int) -> list[int]:
    if examples >= 1000:
        return [8, 16, 32]
    if examples >= 500:
        return [4, 8, 16]
    return [2, 4, 8]


def _heading(study: str, gpus: list["Gpu"]) -> list[str]:
    machine = f"{len(gpus)} x {gpus[0].name}" if gpus else "the CPU"
    commands = f"`sweeper data {_SPEC_FILE}` shows the examples, and `sweeper plan {_SPEC_FILE}` the memory."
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


def _train_section(survey: _Survey) -> list[str]:
    examples = min(survey.summary.train.examples, survey.scale.max_train_examples)
    steps_per_epoch = math.ceil(examples / max(survey.batch_sizes))
    epochs = math.ceil(_FEWEST_STEPS / steps_per_epoch)
    lines = ["train:"]
    if OBJECTIVES[survey.objective] is not SFT:
        lines.append(f"  objective: {survey.objective}   # by the columns")
    lines.append(f"  epochs: {epochs}   # at least {epochs * steps_per_epoch:,} optimiser steps")
    return lines


def _search_section(survey: _Survey) -> list[str]:
    from sweeper.search.auto.priors import prior_learning_rate

    task = OBJECTIVES[survey.objective]
    rate = prior_learning_rate(survey.hidden_size) * task.learning_rate("lora") / SFT.learning_rate("lora")
    rates = f"{{low: {rate / 6:.1g}, high: {rate * 6:.1g}, log: true}}"
    lines = ["search:", f"  learning_rate: {rates}   # around what suits a model of this width"]
    if "beta" in task.settings:
        lines.append("  beta: {low: 0.02, high: 0.5, log: true}")
    else:
        lines.append("  weight_decay: {low: 0.0, high: 0.1}")
    lines.append("  lora_r: [8, 16, 32]")
    lines.append(f"  batch_size: {survey.batch_sizes}   # examples in one optimiser step, over all devices")
    return lines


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


def _text_of(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _study_name(file: Path) -> str:
    return regex.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:60] or "sweep"


def _visible_gpus() -> list["Gpu"] | None:
    """Returns this machine's GPUs, or None if nvidia-smi fails, as on a login node."""
    from sweeper.launchers.devices import GpusUnknown, visible_gpus

    try:
        return visible_gpus()
    except GpusUnknown:
        return None


def _refuse_to_overwrite(path: Path, content: str | None = None) -> None:
    """Raises if a file exists, unless it already has this `content`."""
    if path.exists() and (content is None or path.read_bytes() != content.encode()):
        raise InputError(f"{path} already exists. Remove it, or name another folder: sweeper init DIR")


def _write_spec(folder: Path, spec: str, other_files: dict[str, str] | None = None) -> list[Path]:
    """Writes a spec, any other files, and the schema that editors read. Returns the paths of all but the schema."""
    contents = {_SPEC_FILE: f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{spec}"}
    contents.update(other_files or {})
    for name, content in contents.items():
        _refuse_to_overwrite(folder / name, content)
    schema = json.dumps(json_schema(), indent=1)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8")
    (folder / _SCHEMA_FILE).write_text(schema, encoding="utf-8")
    return [folder / name for name in contents]
