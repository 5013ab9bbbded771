"""Readies each variant of a study, on the same eval rows. One that cannot load is reported, and the others go on."""

import hashlib
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from sweeper.data import eval_rows
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepared import Prepared
from sweeper.driver.kinds import Setup
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.driver.kinds.variants import VariantsSetup
from sweeper.errors import InputError, RunError
from sweeper.launchers.devices import Slot
from sweeper.metrics.scoring import fingerprint
from sweeper.models import architectures, model_files
from sweeper.protocol.folders import StudyFolder
from sweeper.session.identity import IdentityChanged, refuse_changes
from sweeper.session.inputs import located
from sweeper.session.own_defaults import with_own_defaults
from sweeper.spec.identity import identity_of
from sweeper.spec.loading import paths
from sweeper.spec.metrics import PER_TOKEN
from sweeper.spec.settings import Spec
from sweeper.spec.space import extremes
from sweeper.spec.variants import Variant
from sweeper.store import moving
from sweeper.store.records import StudyRecord
from sweeper.wording import Say

FULL_TUNING = 1.5  # its cost over LoRA's: the backward pass also finds every weight's gradient
DIFFERENT_ANSWERS = (
    "The variants' templates give the eval rows different answers, so their scores may not be comparable."
)
OWN_SECTIONS = ("model", "data", "train", "search")
Located = dict[str, tuple[Spec, model_files.ModelFiles]]


@dataclass
class Variants:
    """The spec's, and the stored ones that it no longer names."""

    spec: Spec
    stored: StudyRecord | None
    say: Say
    needed: Collection[str] = ()  # those with unfinished trials, which must not be passed over
    faults: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.specs = {
            each.key: with_own_defaults(self._spec_of(each), self.record(each.key)) for each in self.spec.variants
        }
        self.labels = {each.key: each.label for each in self.spec.variants}
        self.removed = [key for key in (self.stored.variants if self.stored else ()) if key not in self.specs]
        for key in self.removed:
            assert self.stored
            own = self.stored.of(key).spec
            self.specs[key] = self.spec.with_settings({name: getattr(own, name) for name in OWN_SECTIONS})
            self.labels[key] = self.stored.variants[key]["label"]

    def _spec_of(self, variant: Variant) -> Spec:
        """After a move, a searched path still names its variant, but the files are those that came along."""
        if self.stored is None:
            return self.spec.of(variant)
        moved = {
            name: moving.relocated(self.stored, value) for name, value in variant.values.items() if name in paths.NAMES
        }
        return self.spec.of(replace(variant, values=variant.values | moved))

    def record(self, key: str) -> StudyRecord | None:
        return self.stored.of(key) if self.stored and key in self.stored.variants else None

    def failed(self, key: str, error: InputError | RunError) -> None:
        is_last = self.specs.keys() - {*self.faults, *self.removed} <= {key}
        if isinstance(error, IdentityChanged) or key in self.needed or is_last:
            error.args = (f"{error}\n  In the variant {self.labels[key]}.",)
            raise error
        self.faults[key] = str(error)
        if key not in self.removed:
            self.say(f"The variant {self.labels[key]} is left out, and the others go on: {error}")

    @contextmanager
    def tolerated(self, key: str) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            self.failed(key, error)

    def on_same_rows(self) -> tuple[Located, Prepared]:
        found: Located = {}
        for key, own in self.specs.items():
            with self.tolerated(key):
                own, files = located(own, self.record(key))
                architectures.check_objective(own, files.config)
                architectures.quantization_settings(own, files.config)
                found[key] = own, files
        refuse_per_token(self.spec, found.values())
        name = self.stored.eval_rows if self.stored else None
        if not (name and (rows := Prepared(StudyFolder(self.spec.folder).data / name)).is_whole()):
            rows = eval_rows.choose({key: found[key] for key in found if key not in self.removed}, self.failed)
        self.say(eval_rows.describe(rows))
        return {key: found[key] for key in found if key not in self.faults}, rows


def refuse_per_token(spec: Spec, found: Collection[tuple[Spec, model_files.ModelFiles]]) -> None:
    kinds = {
        name: spec.measures[name].kind if name in spec.measures else name
        for name in (each.metric for each in spec.objectives)
    }
    names = [name for name, kind in kinds.items() if kind in PER_TOKEN and not spec.train.task.has_head]
    distinct = {files.path: (own.built_in()[0], files) for own, files in found}
    if names and len(distinct) > 1:
        vocabularies = {model_files.vocabulary_digest(model, files): model.name for model, files in distinct.values()}
        if len(vocabularies) > 1:
            first, second, *_ = vocabularies.values()
            raise InputError(
                f"{names[0]} is per token, and {first} and {second} cut a text into different tokens, so their trials "
                "could not be compared. Set sweep.metric to bits_per_byte, or to a metric on generated text."
            )


def set_up_variants(
    variants: Variants,
    workdir: Path,
    slots: list[Slot],
    trust_data: bool,
    set_up_one: Callable[[Spec, StudyRecord | None, Say, bool, Prepared], BuiltInSetup],
) -> VariantsSetup:
    spec, stored, said = variants.spec, variants.stored, set[str]()
    digest = stored.identity["the data's content"] if stored and trust_data else _eval_digest(spec)
    if stored:
        refuse_changes(stored, spec, None, digest)
    found, rows = variants.on_same_rows()
    parts = {}
    for key, (own, _) in found.items():

        def say(line: str, label: str = variants.labels[key]) -> None:
            if line not in said or line.startswith("Data:"):
                variants.say(f"{label}: {line}")
            said.add(line)

        with variants.tolerated(key):
            parts[key] = set_up_one(own, variants.record(key), say, trust_data or key in variants.removed, rows)
    if answers_differ(parts.values()):
        variants.say(DIFFERENT_ANSWERS)
    first = next(iter(parts.values()))
    fingerprints = dict(first.fingerprints) | {
        name: _of_set(spec, name, stored, trust_data) for name in first.loss_sets
    }
    common = {"questions": first.questions, "fingerprints": fingerprints, "eval_rows": rows.path.name}
    parts = {key: replace(part, fingerprints=fingerprints) for key, part in parts.items()}
    return VariantsSetup(spec, workdir, slots, None, digest, variants=parts, faults=variants.faults, **common)  # type: ignore[arg-type]


def _eval_digest(spec: Spec) -> str:
    data = spec.built_in()[1]
    shares = [data.shares.get("eval"), data.test if isinstance(data.test, float) else None]
    facts = [Inputs(spec, "").content("eval"), shares, data.max_eval_examples]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def answers_differ(parts: Collection[Setup]) -> bool:
    return len({tuple(question.reference.strip() for question in part.questions) for part in parts}) > 1


def _of_set(spec: Spec, name: str, stored: StudyRecord | None, trust_data: bool) -> str:
    """By its files: each variant has other tokens of it."""
    if stored and trust_data and name in stored.scored_with and stored.spec.metrics.get(name) == spec.metrics[name]:
        return stored.scored_with[name]
    content = Inputs(spec.with_settings({"data.eval": spec.metrics[name].data}), "").content("eval")
    return fingerprint(spec.measures[name], repr(content))


def remember(study: StudyRecord, setup: VariantsSetup) -> None:
    """A budget's full trial is one of the costliest variant that the study began with."""
    labels, costs = {each.key: each.label for each in setup.spec.variants}, _costs(setup.variants)
    unit = next((own["cost"] / own["weight"] for own in study.variants.values()), max(costs.values()))
    for key, part in setup.variants.items():
        new = {"place": len(study.variants), "cost": costs[key], "weight": costs[key] / unit, "identity": {}}
        own = study.variants.setdefault(key, new | {"parameters": part.parameters, "loss_sets": {}, "defaults": {}})
        identity = identity_of(part.spec, part.model_commit, part.data_digest)
        del identity["searched names"]
        own["identity"], own["model_commit"] = identity | own["identity"], part.model_commit
        own["settings"] = part.spec.model_dump(mode="json", include=set(OWN_SECTIONS))
        own["label"] = labels.get(key) or own["label"]
    study.eval_rows = setup.eval_rows


def _costs(parts: Mapping[str, BuiltInSetup]) -> dict[str, float]:
    """In proportion to the arithmetic of a full trial."""
    costs = {}
    for key, part in parts.items():
        facts, spec = Prepared(Path(str(part.data_path))).summary()["train"], part.spec
        epochs = statistics.fmean(spec.train_with(point).epochs_of(facts["examples"]) for point in extremes(spec.space))
        costs[key] = part.parameters * facts["tokens"] * epochs * (FULL_TUNING if spec.train.method == "full" else 1)
    return costs
