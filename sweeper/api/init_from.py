"""`init --from`: writes a spec whose first trial is another tool's config, with a search around it."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import regex

from sweeper.api.init import BUDGETS, SCHEMA_LINE, SPEC_FILE, refuse_to_overwrite, write_files
from sweeper.api.init_data import circumstances
from sweeper.errors import InputError, redact
from sweeper.importers import axolotl, llama_factory, trl
from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion, nested
from sweeper.launchers.devices import GpusUnknown, visible_gpus
from sweeper.spec.loading import load_with_folder, other_tools
from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.settings import Spec
from sweeper.wording import Say, printable

_TOOLS = {other_tools.AXOLOTL: axolotl, other_tools.LLAMA_FACTORY: llama_factory, other_tools.TRL: trl}


def write_converted(
    folder: Path, file: Path, gpus: int | None = None, objective: str | None = None, say: Say = print
) -> list[Path]:
    """`gpus` is how many the config ran on, and `objective` the trainer that a TRL config is for."""
    config = Config.read(file)
    if (tool := other_tools.tool_of(config.values)) is None:
        raise InputError(
            f"{file} is not a config for Axolotl (with base_model and datasets), LLaMA-Factory (model_name_or_path "
            "and dataset) or TRL (model_name_or_path and dataset_name). A sweeper spec runs as it is: sweeper run SPEC"
        )
    if objective and tool != other_tools.TRL:
        raise InputError(f"{file} is for {tool}, and says what it trains. --objective is for TRL's configs.")
    refuse_to_overwrite(folder / SPEC_FILE, None)
    count, how_known = (gpus, "as --gpus says") if gpus else _gpus_here()
    out = Conversion(circumstances(count, objective, say))
    _TOOLS[tool].convert(out, config)
    batch = f"batch_size was {out.batch_size}: {out.remarks['train.batch_size']}, {how_known}."
    out.assumed.insert(0, batch + " If it ran on another number, give --gpus N." * (not gpus))
    out.set("study", regex.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:60] or "sweep")
    _search_around(out)
    _validate(out, file)
    report = [f"The first trial is {file}, a config for {tool}.", *_report(out)]
    report = [printable(redact(re.sub(r"[\n\u2028\u2029]", " ", line))) for line in report]
    _make_paths_relative(out, folder)
    written = write_files(folder, {SPEC_FILE: SCHEMA_LINE + "".join(f"# {line}\n" for line in report) + _text(out)})
    for line in report:
        say(line)
    return written


def _gpus_here() -> tuple[int, str]:
    try:
        count = len(visible_gpus())
    except GpusUnknown:  # as on a login node
        count = 0
    return count or 1, "as on this machine" if count else "since none is visible here"


def _range_around(factor: int, value: float) -> dict[str, Any]:
    return {"low": float(f"{value / factor:.3g}"), "high": float(f"{value * factor:.3g}"), "log": True}


def _halved_and_doubled(value: int) -> list[int]:
    return sorted({max(1, value // 2), value, 2 * value})


def _search_around(out: Conversion) -> None:
    """Moves settings from `train` to `search`, and their values to the first point."""
    settings, first = out.settings, {}

    def search(name: str, around: Callable[[Any], Any]) -> None:
        first[name] = settings.pop(f"train.{name}")
        out.set(f"search.{name}", around(first[name]))

    search("learning_rate", functools.partial(_range_around, 5))
    if "train.beta" in settings:
        search("beta", functools.partial(_range_around, 4))
    else:
        search("weight_decay", lambda value: {"low": 0.0, "high": 2 * value or 0.1})
    if rank := settings.get("train.lora_r"):
        alpha = settings["train.lora_alpha"]
        multiple = f"{alpha / rank:.6f}".rstrip("0").rstrip(".")
        if float(multiple) * rank == alpha and not settings.get("train.use_rslora"):
            out.set("train.lora_alpha", f"{multiple}r", f"{alpha:g} at rank {rank}; other ranks keep that scale")
        search("lora_r", _halved_and_doubled)
    if "train.max_steps" not in settings:  # or trials would see unequal data
        search("batch_size", _halved_and_doubled)
    out.set("sweep.budget", BUDGETS["gpu"], "full trials' worth of training; or device time, such as 12h")
    out.set("sweep.start_from", [first], "the config")
    out.set("sweep.first_is_reference", True, "it is never stopped early, and the winner is compared with it")


def _validate(out: Conversion, file: Path) -> None:
    try:
        load_with_folder(nested(out.settings), inputs=False)
    except InputError as error:
        raise InputError(f"{file} has settings that cannot work together here.\n{error}") from None


def _report(out: Conversion) -> Iterator[str]:
    for title, lines in (("Assumed:", out.assumed), ("Not carried over:", out.lost)):
        if lines:
            yield title
            yield from (f"  {line}" for line in dict.fromkeys(lines))


def _make_paths_relative(out: Conversion, folder: Path) -> None:
    """Those within the working directory, so that the spec moves with the project."""

    def moved(source: Any) -> Any:
        if isinstance(source, dict):
            path = moved(source["hub"])
            if path != source["hub"] and not path.startswith("."):
                path = f"./{path}"  # Without the dot, a missing file would be looked for on the Hub.
            return source | {"hub": path}
        is_within = isinstance(source, str) and Path(source).is_relative_to(Path.cwd())
        return os.path.relpath(source, folder) if is_within else source

    train = [moved(source) for source in out.settings["data.train"]]
    out.settings["data.train"] = train if len(train) > 1 else train[0]
    out.settings["data.eval"] = moved(out.settings["data.eval"])


def _text(out: Conversion) -> str:
    def line(name: str) -> str:
        remark = out.remarks[name]
        return f"{name.rpartition('.')[2]}: {_flow(out.settings[name])}{f'   # {remark}' * bool(remark)}\n"

    text = ""
    for top in Spec.model_fields:
        order = [f"{top}.{name}" for name in SECTIONS[(top,)].model_fields] if (top,) in SECTIONS else out.settings
        names = [name for name in order if name in out.settings and name.startswith(f"{top}.")]
        if top in out.settings:
            text += line(top)
        elif names:
            text += f"\n{top}:\n" + "".join(f"  {line(name)}" for name in names)
    return text


def _flow(value: Any) -> str:
    """YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(name)}: {_flow(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null)$)[A-Za-z][\w./-]*", value, re.ASCII):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(
        r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text
    )
