"""`data`: what a spec would train on, before anything does."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from sweeper import migrations
from sweeper.data.prepared import Prepared
from sweeper.data.rows.examples import label_text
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


@dataclass(frozen=True)
class PreparedVariants:
    """The tokens of a study's variants."""

    by_label: dict[str, Prepared]
    is_plain: bool  # The study has one variant, which needs no name.
    learns_from_rewards: bool  # The target tokens are references, which are not trained on.

    @property
    def first(self) -> Prepared:
        return next(iter(self.by_label.values()))


def prepare_data(
    source: SpecSource, overrides: Overrides = (), storage: str | None = None, say: Say = lambda line: None
) -> Prepared:
    """Tokenises a spec's data, and returns the first variant's tokens."""
    return prepare_variants(source, overrides, storage, say).first


def prepare_variants(source: SpecSource, overrides: Overrides, storage: str | None, say: Say) -> PreparedVariants:
    """Tokenises the data of each variant that can be trained."""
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
    return PreparedVariants(prepared, spec.is_plain, spec.train.task.learns_from_rewards)


def _begun_study(spec: Spec, storage: str | None) -> StudyRecord | None:
    """Returns the spec's study if it has begun and its store can be reached."""
    if not StudyFolder(spec.folder).marker.exists():
        return None
    with contextlib.suppress(StoreUnavailable):
        database = Database(choose_url(storage, spec.storage, spec.output_dir))
        migrations.migrate_store(database)
        if store := find_study(database, spec.study):
            migrations.migrate_folder(store, spec.folder)
            with store.read() as reader:
                return reader.study
    return None


def describe_data(variants: PreparedVariants, examples: int) -> dict[str, Any]:
    """Returns the first variant's summary and first examples. Those of searched variants are under `variants`."""
    descriptions = {}
    for label, prepared in variants.by_label.items():
        descriptions[label] = prepared.summary_json() | {"examples": list(shown_examples(prepared, examples))}
    first = next(iter(descriptions.values()))
    if variants.is_plain:
        return first
    return first | {"variants": [description | {"variant": label} for label, description in descriptions.items()]}


def shown_examples(prepared: Prepared, count: int) -> Iterator[list[dict[str, Any]]]:
    """Yields the first training examples, each as stretches of text that are or are not targets.

    A pair's stretches also have their `side`. A classifier's one target is its label.
    """
    file = prepared.tokenizer / "tokenizer.json"
    if not file.exists():
        return
    tokenizer = Tokenizer.from_file(str(file))
    split = prepared.split("train")
    for number in range(min(count, len(split))):
        sequences = split.sequences(number)
        if split.has_labels:
            text = tokenizer.decode(sequences[0].ids.tolist(), skip_special_tokens=False)
            label = label_text(split.labels.label(number))
            yield [{"text": text, "target": False}, {"text": label, "target": True}]
        elif split.has_pairs:
            stretches = []
            for side, tokens in zip(SIDES, sequences, strict=True):
                stretches += [stretch | {"side": side} for stretch in _stretches(tokenizer, tokens)]
            yield stretches
        else:
            yield list(_stretches(tokenizer, sequences[0]))


def _stretches(tokenizer: Tokenizer, example: Tokens) -> Iterator[dict[str, Any]]:
    tokens_shown = 0
    characters_shown = 0
    for is_target, run in itertools.groupby(example.mask.tolist()):
        tokens_shown += len(list(run))
        # Decoded from the start each time: alone, a stretch would lose its leading space.
        text = tokenizer.decode(example.ids[:tokens_shown].tolist(), skip_special_tokens=False)
        yield {"text": text[characters_shown:], "target": is_target}
        characters_shown = len(text)
