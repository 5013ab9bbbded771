"""A study goes on with the tokens that it began with, also where this release would make others of its files."""

import hashlib
import shutil

from sweeper.data import splits
from sweeper.data.fingerprints import Inputs, Origin
from sweeper.data.prepare import cached, check, prepare
from sweeper.data.prepared import Prepared
from sweeper.data.tokens.pools import Reader
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import Spec


def tokens_for(spec: Spec, files: ModelFiles, inputs: Inputs, own: Prepared) -> Prepared:
    """`own`, the study's tokens, unless `spec` or its files really ask for others."""
    then = own.origin()
    now = inputs.origin()
    if then is None or not then.has_training_of(now) or _holds_out_differently(then, now):
        fresh = prepare(spec, files, inputs)
        if fresh.digest() != own.digest() or fresh.trained_tokens() == own.trained_tokens():
            return fresh
    has_test_source = "test" in own.summary()["rows"] or inputs.data.sources("test")
    is_same_test = then is not None and then.test == now.test
    kept = own if is_same_test or not has_test_source else _with_test(spec, files, inputs, own)
    check(spec, files, kept)
    return kept


def _holds_out_differently(then: Origin, now: Origin) -> bool:
    """A test source may replace the rows that `auto` held out. But to take or return those would change training."""
    return then.test != now.test and (now.test == "auto" or (then.test == "auto" and now.test is None))


def _with_test(spec: Spec, files: ModelFiles, inputs: Inputs, own: Prepared) -> Prepared:
    """A test source may be added, changed or taken away at any time, since nothing is chosen by it."""
    summary, origin = own.summary(), inputs.origin()

    def build(into: Prepared) -> None:
        shutil.copytree(own.path, into.path, ignore=shutil.ignore_patterns("test.*"), dirs_exist_ok=True)
        rows = {name: count for name, count in summary["rows"].items() if name != "test"}
        notes = [note for note in summary["notes"] if note["source"] != "test"]
        if inputs.data.sources("test"):
            with Reader(spec, files, inputs.adapter) as reader:
                reader.label_names = own.split("train").label_names
                splits.write_test(reader, "test", reader.write_pool("test", into), into)
            rows, notes = rows | reader.rows, notes + reader.notes.listed()
        into.save_origin(origin)
        into.save_summary({name: summary[name] for name in summary if name != "test"} | {"rows": rows, "notes": notes})

    return cached(spec, hashlib.sha256(f"{own.path.name} {origin}".encode()).hexdigest()[:16], build)
