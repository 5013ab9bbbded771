"""The tokens of a set on which a `loss` metric is measured."""

import json

from sweeper.data import splitting
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepare import cached, check_length
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Document, Example
from sweeper.data.rows.formats import RowParser
from sweeper.data.tokens import token_files
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.model_files import ModelFiles
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Data, Spec


class LossSet:
    """Its one split is called `eval`."""

    def __init__(self, spec: Spec, files: ModelFiles, name: str, chained: Prepared | None) -> None:
        """`chained` are the tokens of a study with an adapter, which may be gone by now."""
        self.name = name
        self.files = files
        source = spec.metrics[name].data
        data = spec.built_in()[1].model_copy(update={"train": source, "eval": source, "test": None})
        self.spec = spec.with_settings({"data": data, "train.objective": SFT.name})
        self.tokenizer = chained.tokenizer if chained else None
        adapter = chained.summary()["adapter"] if chained else ""
        self.inputs = Inputs(self.spec.with_settings({"model.adapter": None}), files.commit + adapter)

    def prepare(self, own: Prepared | None) -> Prepared:
        """`own`, the study's tokens of it, unless the set has changed."""
        try:
            if own is not None and own.origin() == self.inputs.origin():
                return own
            prepared = cached(self.spec, f"loss-{self.inputs.folder_name()}", self._build)
            check_length(self.files, prepared.summary()["longest"])
        except InputError as error:
            raise InputError(f"metrics.{self.name}.data: {error}") from None
        return prepared

    def _build(self, into: Prepared) -> None:
        data = _settings_for(self.spec.built_in()[1])
        with Reader(self.spec.with_settings({"data": data}), self.files, self.tokenizer) as reader:
            rows = splitting.sample(reader.write_pool("eval", into), data.max_eval_examples, self.spec.seed)
        token_files.write_split(into.path, "eval", "eval", rows)
        split = into.split("eval")
        digest = split.digest().hex()[:16]
        summary = {"digest": digest, "longest": int(split.lengths.max()), "notes": reader.notes.listed()}
        into.summary_file.write_text(json.dumps(summary), encoding="utf-8")
        into.save_origin(self.inputs.origin())
        into.save_manifest()


def _settings_for(study: Data) -> Data:
    """The study's own, if the set's first row is like its rows. Else the format is detected."""
    if isinstance(like := _first_example(study), Example) and not isinstance(like, Document):
        return study
    kept = {"train", "eval", "test", "encoding", "add_special_tokens", "max_length", "max_eval_examples"}
    plain = Data.model_validate(study.model_dump(include=kept | ({"columns", "template"} if like else set())))
    if study.format not in ("auto", "chat"):  # a model that trains outside its template is measured outside it
        plain = plain.model_copy(update={"format": "bare"})
    if study.too_long != "split" and not isinstance(_first_example(plain), Document):
        plain = plain.model_copy(update={"too_long": study.too_long})
    return plain


def _first_example(data: Data) -> Example | None:
    parser = RowParser(data)
    try:
        files = sources.read_source(data.sources("eval")[0], "eval", parser.recognises, data.encoding)
        return next((example for rows in files for _, example in parser.examples(rows)), None)
    except InputError:  # if it is a fault of the file's, reading it in full will tell
        return None
