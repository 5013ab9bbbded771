"""Tokenises a study's data once, into a folder named by a fingerprint of everything that shapes it."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from sweeper.data.chat import facts
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepared import Prepared, measure_splits
from sweeper.data.questions import AskedRows
from sweeper.data.summary import Summary
from sweeper.data.tokens import heads, split_writer
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models import adapters, architectures
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.metrics import LOSS_METRICS, METRICS
from sweeper.spec.settings import Spec


def prepare(spec: Spec, files: ModelFiles, inputs: Inputs | None = None) -> Prepared:
    """Returns the folder of the spec's tokens, and makes it if it is not in the study's cache."""
    architectures.check_objective(spec, files.config)
    inputs = inputs or Inputs(spec, files.commit)

    def build(into: Prepared) -> None:
        with Reader(spec, files, inputs.adapter) as reader:
            _build(reader, files, inputs, into)

    prepared = cached(spec, inputs.folder_name(), build)
    check(spec, files, prepared)
    return prepared


def cached(spec: Spec, name: str, build: Callable[[Prepared], None]) -> Prepared:
    """Returns the study's folder of tokens of this name, which `build` fills if need be."""
    return cached_in(StudyFolder(spec.folder).data, name, build)


def cached_in(cache: Path, name: str, build: Callable[[Prepared], None]) -> Prepared:
    """Returns the cache's folder of this name. A new one appears whole or not at all."""
    prepared = Prepared(cache / name)
    if prepared.is_whole():
        return prepared
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if prepared.is_whole():  # another process made it meanwhile
            return prepared
        partial = Prepared(cache / "partial")
        shutil.rmtree(partial.path, ignore_errors=True)
        shutil.rmtree(prepared.path, ignore_errors=True)
        partial.path.mkdir()
        build(partial)
        partial.path.rename(prepared.path)
    return prepared


def _build(reader: Reader, files: ModelFiles, inputs: Inputs, into: Prepared) -> None:
    split_writer.write_splits(reader, files.config, into)
    names = into.split_names()
    head = None
    if reader.task.has_head:
        head = heads.settle_padding(reader, [into.split(name) for name in names])
    reader.tokenizer.save_pretrained(into.tokenizer)
    token_facts = facts.gather(reader.completion_encoder.chats, files)
    trained_tokens = token_facts.trained_tokens
    if inputs.adapter:
        adapters.copy(inputs.adapter, into.adapter)
        trained_tokens = trained_tokens | adapters.trained_tokens(inputs.adapter)
    measured = measure_splits(into, names)
    summary = Summary(
        format="+".join(sorted(reader.parser.formats_seen)),
        encoder_decoder=files.encoder_decoder,
        rows=reader.row_counts,
        max_length=reader.encoder.limits.max_length,
        head=head,
        stop_tokens=token_facts.stop_tokens,
        chat=token_facts.chat,
        trained_tokens=sorted(trained_tokens),
        adapter=inputs.adapter_digest,
        notes=reader.notes.listed(),
        splits=measured.splits,
        overlap=measured.overlap,
        digest=measured.digest,
    )
    into.save_origin(inputs.origin())
    into.save_summary(summary.to_json())


def check(spec: Spec, files: ModelFiles, prepared: Prepared) -> None:
    """Refuses tokens that the spec's metrics cannot be measured on, or that are too long for the model."""
    summary = prepared.read_summary()
    answer_metrics = list(spec.measures_of("answers"))
    if answer_metrics and "text" in summary.format:
        setting = f"metrics.{answer_metrics[0]}"
        if spec.sweep.metric in answer_metrics:
            setting = f"sweep.metric {spec.sweep.metric}"
        raise InputError(f"{setting} needs prompts and answers, but the data is plain text.")
    if spec.train.task.learns_from_rewards:
        _check_references(spec, prepared)
    check_length(files, max(split.longest for split in summary.splits.values()))


def _check_references(spec: Spec, prepared: Prepared) -> None:
    """Refuses rows without a reference where a built-in metric would compare answers with one."""
    for split in map(prepared.split, prepared.split_names()):
        lacking = np.flatnonzero(split.targets == 0)
        names = _comparing_metrics(spec, split.name, has_any=len(lacking) < len(split))
        if len(lacking) and names:
            raise InputError(
                f"{AskedRows(split)[int(lacking[0])].place}: this row has no reference, which {names[0]} needs. "
                f"{len(lacking):,} of the {len(split):,} {split.name} rows have none.\n"
                "  If it is in another column, name that under data: columns: {completion: NAME}"
            )


def _comparing_metrics(spec: Spec, split: str, has_any: bool) -> list[str]:
    """Returns the metrics that every row of this split must have a reference for."""
    measures = spec.measures_of("answers")
    names = [name for name, measure in measures.items() if measure.kind and METRICS[measure.kind].needs_references]
    if split == "train":
        return [name for name in names if name in spec.train.rewards]
    if not has_any:
        in_use = (spec.sweep.metric, *spec.sweep.other_metrics, *spec.sweep.limits)
        names += [name for name in in_use if name in LOSS_METRICS]
    return names


def check_length(files: ModelFiles, longest: int) -> None:
    """Refuses an example that is longer than the model's table of positions."""
    limit = architectures.position_limit(files.config)
    if limit and longest > limit:
        raise InputError(f"An example has {longest:,} tokens, but the model takes {limit:,}. Lower data.max_length.")
