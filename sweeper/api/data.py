"""`data`: what a spec would train on, before anything does."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from sweeper import migrations
from sweeper.data.prepared import Prepared
from sweeper.data.rows.pairs import SIDES
from sweeper.data.tokens.token_files import Tokens
from sweeper.errors import InputError, StoreUnavailable
from sweeper.migrations.kept_defaults import with_kept_defaults
from sweeper.protocol.folders import StudyFolder
from sweeper.session.inputs import located, quiet_libraries, require_eval_set, tokens_of
from sweeper.session.variants import Variants
from sweeper.spec.loading import Overrides, SpecSource, load_spec
from sweeper.spec.settings import Spec
from sweeper.store.database import Database, choose_url
from sweeper.store.records import StudyRecord
from sweeper.store.studies import find_study
from sweeper.wording import Say


def prepare_data(
    source: SpecSource, overrides: Overrides = (), storage: str | None = None, say: Say = lambda line: None
) -> Prepared:
    return next(iter(prepare_variants(source, overrides, storage, say).values()))


def prepare_variants(source: SpecSource, overrides: Overrides, storage: str | None, say: Say) -> dict[str, Prepared]:
    """Returns each variant's tokens, by its label."""
    spec = load_spec(source, overrides)
    if not spec.kind.knows_training:
        raise InputError("This spec runs your own script, so sweeper does not see its data.")
    stored = _begun_study(spec, storage)
    if stored is not None:
        spec = with_kept_defaults(spec, stored)
    require_eval_set(spec)
    variants = Variants(spec, stored, say)
    prepared = {}
    with quiet_libraries():
        rows = variants.share_eval_rows()
        for variant in variants.sound():
            if variant.is_removed:
                continue
            with variants.tolerated(variant):
                settings, files = located(variant.spec, variant.stored)
                prepared[variant.label] = tokens_of(settings, files, variant.stored, say, rows=rows)
    return prepared


def _begun_study(spec: Spec, storage: str | None) -> StudyRecord | None:
    if StudyFolder(spec.folder).marker.exists():
        with contextlib.suppress(StoreUnavailable):
            database = Database(choose_url(storage, spec.storage, spec.output_dir))
            migrations.migrate_store(database)
            if store := find_study(database, spec.study):
                migrations.migrate_folder(store, spec.folder)
                with store.read() as reader:
                    return reader.study
    return None


def shown_examples(prepared: Prepared, count: int) -> Iterator[list[dict[str, Any]]]:
    """The first training examples, each as stretches of text that are or are not targets.

    A pair's also have their `side`. A classifier's one target is its label.
    """
    file = prepared.tokenizer / "tokenizer.json"
    if not file.exists():
        return
    tokenizer, split = Tokenizer.from_file(str(file)), prepared.split("train")
    for number in range(min(count, len(split))):
        sequences = split.sequences(number)
        if split.label_names:
            text = tokenizer.decode(sequences[0].ids.tolist(), skip_special_tokens=False)
            yield [{"text": text, "target": False}, {"text": split.label_names[split.labels[number]], "target": True}]
        elif split.has_pairs:
            sides = zip(SIDES, sequences, strict=True)
            yield [stretch | {"side": side} for side, tokens in sides for stretch in _stretches(tokenizer, tokens)]
        else:
            yield list(_stretches(tokenizer, sequences[0]))


def _stretches(tokenizer: Tokenizer, example: Tokens) -> Iterator[dict[str, Any]]:
    end = shown = 0
    for is_target, run in itertools.groupby(example.mask.tolist()):
        end += len(list(run))
        # Decoded from the start each time: alone, a stretch would lose its leading space.
        text = tokenizer.decode(example.ids[:end].tolist(), skip_special_tokens=False)
        yield {"text": text[shown:], "target": is_target}
        shown = len(text)
