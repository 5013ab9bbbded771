"""A study goes on with the tokens that it began with, also where this release would make others of its files."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable

from sweeper.data.fingerprints import FORMAT, Inputs, Origin
from sweeper.data.models import ModelFiles
from sweeper.data.pools import Reader
from sweeper.data.prepare import cached, check, prepare
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.spec.settings import Spec


def tokens_for(spec: Spec, files: ModelFiles, stored: Spec, own: Prepared, say: Callable[[str], None]) -> Prepared:
    """`own`, the tokens of the study whose spec is `stored`, unless `spec` or its files really ask for others."""
    inputs, summary = Inputs(spec, files.commit), own.summary()
    origin = _origin(inputs, stored, own)
    if origin is None or origin.scores != inputs.origin().scores:
        fresh = prepare(spec, files, inputs)
        found = fresh.summary()
        if fresh.digest() != own.digest() or found["trained_tokens"] == summary.get("trained_tokens"):
            return fresh
    elif summary.get("tokenising") != FORMAT:
        _compare(spec, files, inputs, own, say)
    is_same_test = origin.test == inputs.origin().test if origin else False
    has_test_source = "test" in summary["rows"] or inputs.origin().test
    kept = own if is_same_test or not has_test_source else _with_test(spec, files, inputs, own)
    check(spec, files, kept)
    return kept


def say_if_outdated(spec: Spec, files: ModelFiles, own: Prepared, say: Callable[[str], None]) -> None:
    """For a study that is continued without its files: it can be told only while they are still there."""
    inputs = Inputs(spec, files.commit)
    if own.summary().get("tokenising") != FORMAT and inputs.are_local():
        with contextlib.suppress(InputError):
            if (origin := _origin(inputs, spec, own)) and origin.scores == inputs.origin().scores:
                _compare(spec, files, inputs, own, say)


def _origin(inputs: Inputs, stored: Spec, own: Prepared) -> Origin | None:
    """Format 1 left only a name that depends on the files' paths. It is read once, before they may change."""
    if own.origin() is None and (found := inputs.origin_in_format_1(own.path.name, stored)):
        own.save_origin(found)
    return own.origin()


def _compare(spec: Spec, files: ModelFiles, inputs: Inputs, own: Prepared, say: Callable[[str], None]) -> None:
    try:
        if prepare(spec, files, inputs).summary()["digest"] == own.summary()["digest"]:
            return
        how = "To see how, run sweeper data with --set study=NAME."
    except InputError as error:
        how = f"It would refuse it: {error}"
    say(f"This study goes on with the tokens that it began with. A new study would tokenise differently. {how}")


def _with_test(spec: Spec, files: ModelFiles, inputs: Inputs, own: Prepared) -> Prepared:
    """A test source may be added, changed or taken away at any time, since nothing is chosen by it."""
    summary, origin = own.summary(), inputs.origin()

    def build(into: Prepared) -> None:
        shutil.copytree(own.path, into.path, ignore=shutil.ignore_patterns("test.*"), dirs_exist_ok=True)
        rows = {name: count for name, count in summary["rows"].items() if name != "test"}
        notes = [note for note in summary["notes"] if note["source"] != "test"]
        if origin.test:
            with Reader(spec, files, inputs.adapter) as reader:
                reader.label_names = own.split("train").label_names
                reader.write_split("test", "test", reader.write_pool("test", into), into)
            rows, notes = rows | reader.rows, notes + reader.notes.listed()
        into.save_origin(origin)
        into.save_summary({name: summary[name] for name in summary if name != "test"} | {"rows": rows, "notes": notes})

    return cached(spec, hashlib.sha256(f"{own.path.name} {origin}".encode()).hexdigest()[:16], build)
