"""Tokenises a study's data once, into a folder named by a fingerprint of everything that shapes it."""

import shutil
from collections.abc import Callable
from typing import Any

from filelock import FileLock

from sweeper.data import splits
from sweeper.data.chat import facts
from sweeper.data.fingerprints import Inputs
from sweeper.data.notes import describe
from sweeper.data.prepared import Prepared
from sweeper.data.tokens.pools import Reader, head_facts
from sweeper.errors import InputError
from sweeper.models import adapters, architectures
from sweeper.models.model_files import ModelFiles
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
    names = splits.write_splits(reader, files.config, into)
    head = head_facts(reader, [into.split(name) for name in names]) if reader.task.has_head else {}
    reader.tokenizer.save_pretrained(into.tokenizer)
    found_facts = facts.gather(reader.encoder, files)
    summary = {
        "format": "+".join(sorted(reader.parser.found)),
        "encoder_decoder": files.encoder_decoder,
        "rows": reader.rows,
        "max_length": reader.encoder.limits.max_length,
        **head,
        **found_facts,
    }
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
