"""`init`: writes a spec that runs as it is."""

import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import regex

from sweeper.errors import InputError
from sweeper.spec.objectives import OBJECTIVES, SFT
from sweeper.spec.reference import json_schema

if TYPE_CHECKING:
    from sweeper.models.model_files import ModelFiles

_PACKAGED = files("sweeper") / "quickstart"
_DATA, SPEC_FILE, _SCHEMA = "orders.jsonl", "sweep.yaml", "sweep.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={_SCHEMA}\n"
BUDGETS = {"gpu": 8, "cpu": 3}  # in full trials
_MOST_EXAMPLES = {"gpu": (20_000, 1000), "cpu": (256, 100)}  # to train and to evaluate on
_FEWEST_STEPS = 30  # in a trial with the largest batch. The first ones are spent on warming up

_FITTED = """\
# Made for {machine}. `sweeper data {spec}` shows the examples, and `sweeper plan {spec}` the memory.
study: {study}

model:
  name: {model}   # {parameters} parameters
  quantization: nf4
{switches}
data:
  train: {data}   # {rows:,} rows, read as {row_format}; {lengths}
{columns}  eval: auto   # {eval_examples:,} examples are held out to rank the trials
  test: auto   # {tested}
{samples}
train:
{objective}  epochs: {epochs}   # at least {steps:,} optimiser steps

search:
  learning_rate: {{low: {low:.1g}, high: {high:.1g}, log: true}}   # around what suits a model of this width
  {second}
  lora_r: [8, 16, 32]
  batch_size: {batches}   # examples in one optimiser step, over all devices

sweep:
  budget: {budget}   # full trials' worth of training; or device time, such as 12h

resources:
  devices_per_trial: {per_trial}   # {why}
  strategy: {strategy}
"""


def write_quickstart(folder: Path) -> list[Path]:
    spec = SCHEMA_LINE + (_PACKAGED / SPEC_FILE).read_text(encoding="utf-8")
    return write_files(folder, {SPEC_FILE: spec, _DATA: (_PACKAGED / _DATA).read_text(encoding="utf-8")})


def write_fitted(
    folder: Path, model: str, data: str, columns: dict[str, str], say: Callable[[str], None] = print
) -> list[Path]:
    """`model` and `data` are paths from the working directory, or Hub ids."""
    import glob

    from sweeper.api.plan import plan
    from sweeper.data.prepare import warnings_of
    from sweeper.launchers.devices import GpusUnknown, visible_gpus
    from sweeper.search.auto.prior import prior_learning_rate

    refuse_to_overwrite(folder / SPEC_FILE, None)
    is_hub = re.fullmatch(r"[\w-]+/[\w-]+", data) is not None and not glob.glob(data)  # noqa: PTH207
    source: Any = {"hub": data} if is_hub else data
    try:
        gpus = visible_gpus()
    except GpusUnknown:  # as on a login node
        say("nvidia-smi fails here, so the spec is sized for the CPU.")
        gpus = []
    device = "gpu" if gpus else "cpu"
    most_train, most_eval = _MOST_EXAMPLES[device]
    with tempfile.TemporaryDirectory() as scratch:
        draft: dict[str, Any] = {"output_dir": scratch, "model": {"name": model}}
        objective, found = _objective(draft | {"data": {"train": source}}, columns)
        draft["train"], task = {"objective": objective}, OBJECTIVES[objective]
        draft["data"] = {"train": source, "columns": columns}
        summary = _summary_of(draft)
        for line in warnings_of(summary):
            say(line)
        longest = max(summary[name]["longest"] for name in ("train", "eval"))
        count = summary["train"]["examples"]
        batches = _batch_sizes(min(count, most_train))
        draft["search"] = {"lora_r": [32], "batch_size": batches[-1:]}
        alone = plan(draft, [] if gpus else ["resources.devices=cpu"], longest=longest)
    fits = alone["extremes"][-1]["fits"] or len(gpus) < 2
    rate = prior_learning_rate(found.hidden_size or 4096) * task.learning_rate("lora") / SFT.learning_rate("lora")
    caps = {"train": (count, most_train), "eval": (summary["eval"]["examples"], most_eval)}
    steps_per_epoch = math.ceil(min(count, most_train) / batches[-1])
    epochs = math.ceil(_FEWEST_STEPS / steps_per_epoch)
    relative = os.path.relpath(data, folder) if not is_hub else source
    text = _FITTED.format(
        machine=f"{len(gpus)} x {gpus[0].name}" if gpus else "the CPU",
        spec=SPEC_FILE,
        study=_quoted(regex.sub(r"[^\w.-]+", "-", Path(data).stem).strip(".-")[:60] or "sweep"),
        model=_quoted(str(Path(model).absolute()) if Path(model).is_dir() else model),
        parameters=f"{alone['parameters']:,}",
        data=_quoted(relative),
        rows=summary["rows"]["train"],
        row_format=summary["format"],
        columns=f"  columns: {_quoted(columns)}\n" if columns else "",
        switches="".join(
            f"  chat_template_args: {{{name}: true}}   # the rows have reasoning\n"
            for name in draft["model"].get("chat_template_args", ())
        ),
        eval_examples=summary["eval"]["examples"],
        tested=_about_test(summary),
        epochs=epochs,
        steps=epochs * steps_per_epoch,
        lengths=f"the median example has {summary['train']['median']:,} tokens, and the longest {longest:,}",
        samples="".join(
            f"  max_{name}_examples: {most}   # a sample keeps trials short\n"
            for name, (have, most) in caps.items()
            if have > most
        ),
        objective=f"  objective: {objective}   # by the columns\n" * (task is not SFT),
        second="beta: {low: 0.02, high: 0.5, log: true}"
        if "beta" in task.settings
        else "weight_decay: {low: 0.0, high: 0.1}",
        low=rate / 6,
        high=rate * 6,
        batches=batches,
        budget=BUDGETS[device],
        per_trial=1 if fits else "all",
        why="trials run side by side" if fits else "the model is too large for one GPU",
        strategy="ddp" if fits else "layers",
    )
    return write_files(folder, {SPEC_FILE: SCHEMA_LINE + text})


def _batch_sizes(examples: int) -> list[int]:
    if examples >= 1000:
        return [8, 16, 32]
    return [4, 8, 16] if examples >= 500 else [2, 4, 8]


def _about_test(summary: dict[str, Any]) -> str:
    if "test" not in summary:
        return "there are too few rows to hold out a test set: name a file to have the winner scored on it"
    return f"{summary['test']['examples']:,} more are kept back to score the winner"


def _objective(draft: dict[str, Any], columns: dict[str, str]) -> tuple[str, "ModelFiles"]:
    """The one that the first row's columns suggest."""
    from sweeper.data.readers.sources import read_source
    from sweeper.data.rows import formats
    from sweeper.models import architectures, model_files
    from sweeper.session.inputs import located, quiet_libraries
    from sweeper.spec import load_spec

    with quiet_libraries():
        spec, found = located(load_spec(draft), None)
        model, data = spec.with_settings({"data.columns": columns}).built_in()
        parsers = [formats.RowParser(data, task=task) for task in OBJECTIVES.values()]
        files = read_source(data.sources("train")[0], "train", lambda names: any(p.recognises(names) for p in parsers))
        names = next((list(row.fields) for rows in files for row in rows), [])
        model_files.load_tokenizer(model, found, generates=False)
        return formats.objective_for(names, data, architectures.is_encoder(found.config)), found


def _summary_of(draft: dict[str, Any]) -> dict[str, Any]:
    """Prepares the data. If the rows have reasoning, it turns that on in `draft`'s chat template."""
    from sweeper.api.data import prepare_data
    from sweeper.data.chat.render import ThinkingOff

    try:
        return prepare_data(draft).summary()
    except InputError as error:
        if not isinstance(error.__cause__, ThinkingOff) or "chat_template_args" in draft["model"]:
            raise
        draft["model"]["chat_template_args"] = {error.__cause__.switch: True}
        return _summary_of(draft)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def refuse_to_overwrite(path: Path, content: str | None) -> None:
    if path.exists() and (content is None or path.read_bytes() != content.encode()):
        raise InputError(f"{path} already exists. Remove it, or name another folder: sweeper init DIR")


def write_files(folder: Path, contents: dict[str, str]) -> list[Path]:
    for name, content in contents.items():
        refuse_to_overwrite(folder / name, content)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (contents | {_SCHEMA: json.dumps(json_schema(), indent=1)}).items():
        (folder / name).write_text(content, encoding="utf-8")
    return [folder / name for name in contents]
