"""Tokenises a study's data once, into a folder named by a fingerprint of everything that shapes it."""

import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
from filelock import FileLock

from sweeper.data import adapters, architectures, splitting, tokens
from sweeper.data.chat import facts
from sweeper.data.fingerprints import FORMAT, Inputs
from sweeper.data.models import ModelFiles
from sweeper.data.notes import describe
from sweeper.data.pools import Reader, head_facts
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import SPLITS, Spec


def prepare(spec: Spec, files: ModelFiles, inputs: Inputs | None = None) -> Prepared:
    architectures.check_objective(spec, files.config)
    inputs = inputs or Inputs(spec, files.commit)

    def build(into: Prepared) -> None:
        with Reader(spec, files, inputs.adapter) as reader:
            _build(reader, files, inputs, into)

    prepared = cached(spec, inputs.folder_name(), build)
    check(spec, files, prepared)
    return prepared


def cached(spec: Spec, name: str, build: Callable[[Prepared], None]) -> Prepared:
    """The folder appears whole or not at all."""
    cache = StudyFolder(spec.folder).data
    prepared = Prepared(cache / name)
    if not prepared.is_whole():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not prepared.is_whole():
                partial = Prepared(cache / "partial")
                for leftover in (partial, prepared):
                    shutil.rmtree(leftover.path, ignore_errors=True)
                partial.path.mkdir()
                build(partial)
                partial.path.rename(prepared.path)
    return prepared


def _build(reader: Reader, files: ModelFiles, inputs: Inputs, into: Prepared) -> None:
    spec, data = reader.spec, reader.data
    has_template = bool(reader.tokenizer.chat_template) and not files.encoder_decoder
    rows = {name: reader.write_pool(name, into) for name in SPLITS if data.sources(name)}
    pools = {name: name if name in rows else "train" for name in SPLITS}
    keys = tokens.read_index(into.path / "train")["key"]
    for name in ("eval", "test"):
        if isinstance(fraction := getattr(data, name), float):
            left = rows["train"]
            share = fraction * (len(keys) / len(left))
            kept, taken = splitting.hold_out(keys[left], share, name, reader.labels("train", left, into))
            rows["train"], rows[name] = left[kept], left[taken]
    if data.overlap == "drop":
        held = [tokens.read_index(into.path / pools[name])["key"][rows[name]] for name in rows if name != "train"]
        is_held = np.isin(keys[rows["train"]], np.concatenate(held))
        if is_held.all():
            raise InputError("Every training example has its prompt in data.eval or data.test, so none is left.")
        if is_held.any():
            reader.notes.warn(f"{is_held.sum():,} training examples are held out: their prompts are in eval or test.")
        rows["train"] = rows["train"][~is_held]
    for name, chosen in rows.items():
        most = {"train": data.max_train_examples, "eval": data.max_eval_examples}.get(name)
        rows[name] = splitting.sample(chosen, most, spec.seed, reader.labels(pools[name], chosen, into))
    if reader.texts and (trained := reader.labels("train", rows["train"], into)) is not None:
        reader.label_names = reader.texts.classes.ordered(set(trained.tolist()), files.config, reader.notes)
    for name, chosen in rows.items():
        reader.write_split(name, pools[name], chosen, into)
    head = head_facts(reader, [into.split(name) for name in rows]) if reader.task.has_head else {}
    reader.tokenizer.save_pretrained(into.tokenizer)
    found = reader.parser.found
    summary = {"format": "+".join(sorted(found)), "encoder_decoder": files.encoder_decoder, "rows": reader.rows}
    summary |= {"tokenising": FORMAT} | head | (found_facts := facts.gather(reader.encoder, files, found, has_template))
    if inputs.adapter:
        adapters.keep(inputs.adapter, into.adapter)
        trained_tokens = sorted({*found_facts["trained_tokens"], *adapters.trained_tokens(inputs.adapter)})
        summary |= {"adapter": inputs.adapter_digest, "trained_tokens": trained_tokens}
    into.save_origin(inputs.origin())
    into.save_summary(summary | {"notes": reader.notes.listed()})


def check(spec: Spec, files: ModelFiles, prepared: Prepared) -> None:
    summary = prepared.summary()
    if (names := list(spec.measures_of("answers"))) and "text" in summary["format"]:
        metric = f"sweep.metric {spec.sweep.metric}" if spec.sweep.metric in names else f"metrics.{names[0]}"
        raise InputError(f"{metric} needs prompts and answers, but the data is plain text.")
    check_length(files, max(summary[name]["longest"] for name in SPLITS if name in summary))


def check_length(files: ModelFiles, longest: int) -> None:
    if (limit := architectures.position_limit(files.config)) and longest > limit:
        raise InputError(f"An example has {longest:,} tokens, but the model takes {limit:,}. Lower data.max_length.")


def warnings_of(summary: dict[str, Any]) -> list[str]:
    lines = [describe(note) for note in summary["notes"]]
    if summary["overlap"]:
        lines.append(f"{summary['overlap']:,} eval examples share their prompt with a training example.")
    if shared := summary.get("test", {}).get("overlap"):
        lines.append(f"{shared:,} test examples share their prompt with a training or eval example.")
    return lines
