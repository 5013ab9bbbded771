"""Tokenises the sets on which `loss` metrics are measured."""

import json
import re
from dataclasses import replace

from sweeper.data import sampling
from sweeper.data.fingerprints import Inputs
from sweeper.data.notes import Note
from sweeper.data.prepare import cached, check_length
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Document, Example
from sweeper.data.rows.formats import RowParser
from sweeper.data.summary import LossSetSummary
from sweeper.data.tokens import token_files
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.model_files import ModelFiles
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Data, Spec

# The study's settings that hold for a set whose rows are of another kind.
_ALWAYS_KEPT = {"train", "eval", "test", "encoding", "add_special_tokens", "max_length", "max_eval_examples"}
_HINT = re.compile(r"Write under (train|data):|Say which is which|^.*, write under ", re.MULTILINE)


class LossSet:
    """Makes the tokens of one `loss` metric's data. They have one split, which is called `eval`."""

    def __init__(self, spec: Spec, files: ModelFiles, name: str, chained: Prepared | None) -> None:
        """Takes as `chained` the tokens of a study that goes on from an adapter, which may itself be gone by now."""
        self.name = name
        self.files = files
        source = spec.metrics[name].data
        _, study_data = spec.built_in()
        data = study_data.model_copy(update={"train": source, "eval": source, "test": None})
        self.spec = spec.with_settings({"data": data, "train.objective": SFT.name})
        self.tokenizer = None
        model_version = files.commit
        if chained:
            self.tokenizer = chained.tokenizer
            model_version += str(chained.read_summary().adapter)
        self.inputs = Inputs(self.spec.with_settings({"model.adapter": None}), model_version)

    def prepare(self, stored: Prepared | None) -> Prepared:
        """Returns `stored`, the study's tokens of this set, or new ones if the set has changed."""
        try:
            if stored is not None and stored.origin() == self.inputs.origin():
                return stored
            prepared = cached(self.spec, f"loss-{self.inputs.folder_name()}", self._build)
            check_length(self.files, prepared.read_loss_set_summary().longest)
        except InputError as error:
            raise InputError(f"metrics.{self.name}.data: {_with_own_hint(str(error))}") from None
        return prepared

    def _build(self, into: Prepared) -> None:
        data = _settings_for(self.spec.built_in()[1])
        with Reader(self.spec.with_settings({"data": data}), self.files, self.tokenizer) as reader:
            all_rows = reader.write_pool("eval", into)
        rows = sampling.sample(all_rows, data.max_eval_examples, self.spec.seed)
        token_files.write_split(into.path, "eval", pool="eval", rows=rows)
        split = into.split("eval")
        notes = [_without_hint(note) for note in reader.notes.listed()]
        summary = LossSetSummary(digest=split.digest().hex()[:16], longest=int(split.lengths.max()), notes=notes)
        into.summary_file.write_text(json.dumps(summary.to_json()), encoding="utf-8")
        into.save_origin(self.inputs.origin())
        into.save_manifest()


def _with_own_hint(message: str) -> str:
    """Returns an error without the hints that would change the study's own settings, which a set has none of."""
    hint = _HINT.search(message)
    if hint is None:
        return message
    return (
        f"{message[: hint.start()].rstrip()}\n"
        "  A set for a loss has the columns text; prompt and completion; or messages. Rename the file's columns."
    )


def _without_hint(note: Note) -> Note:
    return replace(note, fix=None) if _HINT.search(note.fix or "") else note


def _settings_for(study: Data) -> Data:
    """Returns the study's settings if the set's first row is like its rows, or else ones that detect the format."""
    first = _first_example(study)
    if first is not None and not isinstance(first, Document):
        return study
    kept = _ALWAYS_KEPT
    if first is not None:
        kept = kept | {"columns", "header", "template"}
    plain = Data.model_validate(study.model_dump(include=kept))
    if study.format not in ("auto", "chat"):  # a model that trains outside its template is measured outside it
        plain = plain.model_copy(update={"format": "bare"})
    if study.too_long != "split" and not isinstance(_first_example(plain), Document):
        plain = plain.model_copy(update={"too_long": study.too_long})
    return plain


def _first_example(data: Data) -> Example | None:
    """Returns the set's first example, or None if these settings cannot read one."""
    parser = RowParser(data)
    try:
        for rows in sources.read_source(data.sources("eval")[0], "eval", parser.header_test, data.encoding):
            for _, example in parser.examples(rows):
                return example
    except InputError:  # if it is a fault of the file's, reading it in full will tell
        return None
    return None
