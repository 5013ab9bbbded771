"""The tokens of a set on which a `loss` metric is measured."""

import json
from pathlib import Path

from sweeper import manifest
from sweeper.data import splitting, tokens
from sweeper.data.examples import Document, Example
from sweeper.data.fingerprints import Inputs
from sweeper.data.formats import RowParser
from sweeper.data.models import ModelFiles
from sweeper.data.pools import Reader
from sweeper.data.prepare import cached, check_length
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.errors import InputError
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Data, Spec


def prepare_set(spec: Spec, files: ModelFiles, name: str, chained: Prepared | None) -> Prepared:
    """Its one split is called `eval`. `chained` are the tokens of a study with an adapter, which may be gone by now."""
    source = spec.metrics[name].data
    data = spec.built_in()[1].model_copy(update={"train": source, "eval": source, "test": None})
    own = spec.with_settings({"data": data, "train.objective": SFT.name})
    adapter, tokenizer = (chained.summary()["adapter"], chained.tokenizer) if chained else ("", None)
    plain = Inputs(own.with_settings({"model.adapter": None}), files.commit + adapter)
    try:
        prepared = cached(
            spec,
            f"loss-{plain.folder_name()}",
            lambda into: _build(own, files, into, tokenizer),
        )
        check_length(files, prepared.summary()["longest"])
    except InputError as error:
        raise InputError(f"metrics.{name}.data: {error}") from None
    return prepared


def _build(spec: Spec, files: ModelFiles, into: Prepared, tokenizer: Path | None) -> None:
    data = _settings_for(spec.built_in()[1])
    with Reader(spec.with_settings({"data": data}), files, tokenizer) as reader:
        rows = splitting.sample(reader.write_pool("eval", into), data.max_eval_examples, spec.seed)
    tokens.write_split(into.path, "eval", "eval", rows)
    split = into.split("eval")
    summary = {"digest": split.digest().hex()[:16], "longest": int(split.lengths.max()), "notes": reader.notes.listed()}
    into.summary_file.write_text(json.dumps(summary), encoding="utf-8")
    (into.path / manifest.NAME).write_text(manifest.text_for(into.path))


def _settings_for(study: Data) -> Data:
    """The study's own, if the set's first row is like its rows. Else the format is detected."""
    if isinstance(like := _first_example(study), Example) and not isinstance(like, Document):
        return study
    kept = {"train", "eval", "encoding", "add_special_tokens", "max_length", "max_eval_examples"}
    plain = Data.model_validate(study.model_dump(include=kept | ({"columns", "template"} if like else set())))
    return plain.model_copy(update={"too_long": "split"}) if isinstance(_first_example(plain), Document) else plain


def _first_example(data: Data) -> Example | None:
    parser = RowParser(data)
    try:
        files = sources.read_source(data.sources("eval")[0], "eval", parser.recognises, data.encoding)
        return next((example for rows in files for _, example in parser.examples(rows)), None)
    except InputError:  # if it is a fault of the file's, reading it in full will tell
        return None
