"""Lists the variants that a command works on. One that fails is reported, and the others go on."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from sweeper.data import eval_rows
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError, RunError
from sweeper.migrations.kept_defaults import with_kept_defaults
from sweeper.models import architectures, model_files
from sweeper.protocol.folders import StudyFolder
from sweeper.session.identity import IdentityChanged
from sweeper.session.inputs import located, require_eval_set
from sweeper.spec.loading import paths
from sweeper.spec.settings import Spec
from sweeper.spec.variants import VARIANT_SECTIONS, Variant, variant_spec
from sweeper.store import moving
from sweeper.store.records import StudyRecord, VariantRecord
from sweeper.wording import Say

Located = tuple[Spec, model_files.ModelFiles]


@dataclass(frozen=True)
class WantedVariant:
    """A variant of the spec, or a stored one that the spec no longer names."""

    key: str
    label: str
    spec: Spec
    stored: VariantRecord | None  # if the study has begun with it
    is_removed: bool = False  # it gets no new trials, but those that it has may go on


class Variants:
    """Goes through a study's variants, and keeps track of those that had to be left out."""

    def __init__(self, spec: Spec, stored: StudyRecord | None, say: Say, needed: Collection[str] = ()) -> None:
        """`needed` holds the keys of those with unfinished trials, which must not be left out."""
        self.spec = spec
        self.stored = stored
        self.say = say
        self.needed = needed
        self.faults: dict[str, str] = {}  # by key, why a variant is left out
        self._said: set[str] = set()
        records = stored.variants_for(spec) if stored else {}
        self.wanted = {variant.key: self._of_spec(variant, records.get(variant.key)) for variant in spec.variants}
        for key, record in records.items():
            if key not in self.wanted:
                self.wanted[key] = self._of_record(record)

    def _of_spec(self, variant: Variant, record: VariantRecord | None) -> WantedVariant:
        key = variant.key  # a move does not change it
        if self.stored:
            variant = _moved(variant, self.stored)
        spec = variant.spec
        if record is not None:
            spec = with_kept_defaults(spec, record)
        return WantedVariant(key, variant.label, spec, record)

    def _of_record(self, record: VariantRecord) -> WantedVariant:
        stored_spec = record.spec
        spec = variant_spec(self.spec, {name: getattr(stored_spec, name) for name in VARIANT_SECTIONS})
        return WantedVariant(record.key, record.label, spec, record, is_removed=True)

    def sound(self) -> list[WantedVariant]:
        """Returns those that have not been left out so far."""
        return [variant for variant in self.wanted.values() if variant.key not in self.faults]

    def tell(self, variant: WantedVariant, line: str, *, even_if_said: bool = False) -> None:
        """Says a line about a variant. Among several, it is named, and what holds for others too is said once."""
        if self.spec.is_plain:
            self.say(line)
        elif even_if_said or line not in self._said:
            self.say(f"{variant.label}: {line}")
        self._said.add(line)

    @contextmanager
    def tolerated(self, variant: WantedVariant) -> Iterator[None]:
        """Leaves the variant out if the block fails, unless the study cannot go on without it."""
        try:
            yield
        except (InputError, RunError) as error:
            self._leave_out(variant.key, error)

    def _leave_out(self, key: str, error: InputError | RunError) -> None:
        variant = self.wanted[key]
        is_last = all(other.is_removed or other is variant for other in self.sound())
        if is_last or key in self.needed or isinstance(error, IdentityChanged):
            if not self.spec.is_plain:
                error.args = (f"{error}\n  In the variant {variant.label}.",)
            raise error
        self.faults[key] = str(error)
        if not variant.is_removed:
            self.say(f"The variant {variant.label} is left out, and the others go on: {error}")

    def share_eval_rows(self) -> Prepared | None:
        """Returns the rows that all searched variants answer, so that their scores can be compared.

        A plain study has none: its eval set is made with its tokens.
        """
        if self.spec.is_plain:
            return None
        require_eval_set(self.spec)
        models = self._located()
        refuse_per_token(self.spec, models.values())
        rows = self._stored_rows()
        if rows is None:
            present = {key: model for key, model in models.items() if not self.wanted[key].is_removed}
            rows = eval_rows.choose(present, self._leave_out)
        self.say(eval_rows.describe(rows))
        return rows

    def _located(self) -> dict[str, Located]:
        models = {}
        for variant in self.sound():
            with self.tolerated(variant):
                spec, files = located(variant.spec, variant.stored)
                architectures.check_objective(spec, files.config)
                architectures.quantization_settings(spec, files.config)
                models[variant.key] = spec, files
        return models

    def _stored_rows(self) -> Prepared | None:
        if self.stored is None or self.stored.eval_rows is None:
            return None
        rows = Prepared(StudyFolder(self.spec.folder).data / self.stored.eval_rows)
        return rows if rows.is_whole() else None


def _moved(variant: Variant, study: StudyRecord) -> Variant:
    """Returns the variant with the files that came along in a move. A searched path still names it, by its old key."""
    moved = {name: moving.relocated(study, value) for name, value in variant.values.items() if name in paths.NAMES}
    if not moved:
        return variant
    return replace(variant, values=variant.values | moved)


def refuse_per_token(spec: Spec, models: Collection[Located]) -> None:
    """Refuses to rank by a metric per token where the models cut a text into different tokens."""
    if spec.train.task.has_head:
        return
    names = [objective.metric for objective in spec.objectives if spec.is_per_token(objective.metric)]
    distinct = {files.path: (settings.built_in()[0], files) for settings, files in models}
    if names and len(distinct) > 1:
        vocabularies = {model_files.vocabulary_digest(model, files): model.name for model, files in distinct.values()}
        if len(vocabularies) > 1:
            first, second, *_ = vocabularies.values()
            raise InputError(
                f"{names[0]} is per token, and {first} and {second} cut a text into different tokens, so their trials "
                "could not be compared. Set sweep.metric to bits_per_byte, or to a metric on generated text."
            )


def eval_digest(spec: Spec) -> str:
    """Returns what stands for the data in the identity of a study with searched variants: its eval source alone."""
    data = spec.built_in()[1]
    shares = [data.shares.get("eval"), data.test if isinstance(data.test, float) else None]
    facts = [Inputs(spec, "").content("eval"), shares, data.max_eval_examples]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
