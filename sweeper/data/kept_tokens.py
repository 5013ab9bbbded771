"""Decides whether a study goes on with the tokens that it began with.

It does so long as its settings and files are the same, also where tokenising them again would give other tokens.
"""

import hashlib
import shutil

from sweeper.data.fingerprints import Inputs, Origin
from sweeper.data.prepare import cached, check, prepare
from sweeper.data.prepared import Prepared, measure
from sweeper.data.tokens import split_writer
from sweeper.data.tokens.pools import Reader
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import Spec


def tokens_for(spec: Spec, files: ModelFiles, inputs: Inputs, stored: Prepared) -> Prepared:
    """Returns `stored`, the study's tokens, unless `spec` or its files really ask for others."""
    then = stored.origin()
    now = inputs.origin()
    if then is None or not _trains_alike(then, now):
        fresh = prepare(spec, files, inputs)
        if fresh.digest() != stored.digest() or fresh.trained_tokens() == stored.trained_tokens():
            return fresh
    has_test_source = "test" in stored.read_summary().rows or inputs.data.sources("test")
    is_same_test = then is not None and then.test == now.test
    if has_test_source and not is_same_test:
        stored = _with_new_test(spec, files, inputs, stored)
    check(spec, files, stored)
    return stored


def _trains_alike(then: Origin, now: Origin) -> bool:
    """Returns whether both origins give the same train and eval examples."""
    if then.settings != now.settings or then.content != now.content:
        return False
    # A test source may replace the rows that `auto` held out. But to take or return those would change training.
    takes_rows = then.test != "auto" and now.test == "auto"
    returns_rows = then.test == "auto" and now.test is None
    return not (takes_rows or returns_rows)


def _with_new_test(spec: Spec, files: ModelFiles, inputs: Inputs, stored: Prepared) -> Prepared:
    """Returns a copy of the study's tokens with the spec's test set, or with none.

    A test source may be added, changed or taken away at any time, since nothing is chosen by it.
    """
    summary = stored.read_summary()
    origin = inputs.origin()

    def build(into: Prepared) -> None:
        shutil.copytree(stored.path, into.path, ignore=shutil.ignore_patterns("test.*"), dirs_exist_ok=True)
        row_counts = {name: count for name, count in summary.rows.items() if name != "test"}
        notes = [note for note in summary.notes if note.source != "test"]
        if inputs.data.sources("test"):
            with Reader(spec, files, inputs.adapter) as reader:
                reader.label_names = stored.split("train").label_names
                rows = reader.write_pool("test", into)
                split_writer.write_test(reader, "test", rows, into)
            row_counts |= reader.row_counts
            notes += reader.notes.listed()
        into.save_origin(origin)
        body = stored.summary_json()  # as JSON, so that what a migration noted in it stays
        body.pop("test", None)
        body["rows"] = row_counts
        body["notes"] = [note.to_json() for note in notes]
        into.save_summary(body | measure(into, into.split_names()))

    folder_name = hashlib.sha256(f"{stored.path.name} {origin}".encode()).hexdigest()[:16]
    return cached(spec, folder_name, build)
