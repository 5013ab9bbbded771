"""A stored study, and its variants.

A plain study's one variant is stored in the study's own document, and searched variants each in an entry of it. Only
this module knows that: everyone else asks for `variants`, or for one `variant`.
"""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from sweeper.protocol.data_warnings import DataWarning
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.keys import dump_part, load_part
from sweeper.spec.settings import Spec, Sweep
from sweeper.spec.space import space_size
from sweeper.spec.variants import PLAIN_KEY, VARIANT_SECTIONS, Variant, variant_spec
from sweeper.store.records.document import dump_variant_key, load_variant_key
from sweeper.store.records.results import Confirmation, HeldOutScores
from sweeper.store.schema import BASELINE, VARIANTS

# The keys of a study's document and of a searched variant's entry, in the order in which they are written.
STUDY_KEYS = (
    "name", "uid", "settings", "workdir", "trials", "identity", "created", "model_commit", "data", "baseline", "parent",
    "confirmation", "spare", "optuna_id", "distributions", "budget", "trials_from", "loss_sets", "scored_with",
    "untuned_asked", "variants", "faults", "eval_rows", "place", "defaults", "test", "data_warnings", "homes",
    "written_limits", "full_group_size",
)  # fmt: skip
_VARIANT_KEYS = (
    "place", "cost", "weight", "identity", "parameters", "loss_sets", "defaults", "model_commit", "settings", "label",
    "data", "data_warnings", "baseline", "untuned_asked",
)  # fmt: skip
# The keys of a study's document that hold its plain variant. That also shares the study's identity and defaults.
_PLAIN_VARIANT_KEYS = ("model_commit", "data", "baseline", "loss_sets", "untuned_asked", "place", "data_warnings")


@dataclass
class VariantRecord:
    """What is stored of one variant: its model, its tokens and its untuned model's scores."""

    study: "StudyRecord" = field(compare=False, repr=False)
    key: str
    identity: dict[str, Any] = field(default_factory=dict)  # what defines its scores
    defaults: dict[str, Any] = field(default_factory=dict)  # as a study's
    model_commit: str | None = None
    data: str | None = None  # the name of the folder with its tokens
    loss_sets: dict[str, str] = field(default_factory=dict)  # by metric, the name of the folder with its tokens
    data_warnings: list[DataWarning] = field(default_factory=list)
    baseline: dict[str, float] | None = None  # the untuned model's scores, once they are measured
    untuned_asked: int = 0  # how many questions the untuned model was asked

    # What tells a searched variant from the others.
    place: int | None = None  # in the order in which they came
    label: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # its `VARIANT_SECTIONS`
    parameters: int | None = None  # its model's
    cost: float = 1.0  # in proportion to the arithmetic of a full trial
    weight: float = 1.0  # what a full trial of it costs, in the budget's full trials

    @property
    def is_plain(self) -> bool:
        return self.place is None

    @property
    def spec(self) -> Spec:
        """Returns the settings that its trials run with."""
        if self.is_plain:
            return self.study.spec
        parsed = _parsed(json.dumps(self.study.settings | self.settings))
        return variant_spec(self.study.spec, {name: getattr(parsed, name) for name in VARIANT_SECTIONS})

    @property
    def eval_rows(self) -> str | None:
        """Returns the name of the folder with the rows that it shares with the other variants."""
        return None if self.is_plain else self.study.eval_rows

    @property
    def baseline_number(self) -> int:
        """Returns the trial number under which its untuned model's results are kept."""
        return BASELINE if self.place is None else VARIANTS - 2 * self.place

    @property
    def questions_number(self) -> int:
        return self.baseline_number - 1

    def lacks_baseline(self, spec: Spec) -> bool:
        """Tells whether its untuned model is still to be measured, also for a metric that has come since."""
        if self.baseline is None or self.untuned_asked < spec.most_answers:
            return True
        return bool(spec.measures.keys() - self.baseline)

    def values_of(self, keys: tuple[str, ...]) -> dict[str, Any]:
        """Returns those fields as they are stored."""
        body = {key: getattr(self, key) for key in keys}
        return body | {"data_warnings": [warning.to_json() for warning in self.data_warnings]}

    def to_json(self) -> dict[str, Any]:
        body = self.values_of(_VARIANT_KEYS)
        if self.baseline is None:
            del body["baseline"], body["untuned_asked"]
        return body

    @classmethod
    def from_json(cls, study: "StudyRecord", key: str, body: Mapping[str, Any]) -> Self:
        fields = {name: body[name] for name in _VARIANT_KEYS if name in body}
        fields["data_warnings"] = [DataWarning.from_json(warning) for warning in body["data_warnings"]]
        return cls(study, key, **fields)


@dataclass
class StudyRecord:
    name: str
    uid: str
    settings: dict[str, Any]  # the spec, with every default written out and no storage URL
    workdir: str
    trials: int
    identity: dict[str, Any]  # what defines its score
    created: float
    parent: str | None = None  # a child study, named `<parent's name>/<purpose>`, holds runs that are not trials
    confirmation: Confirmation | None = None
    test: HeldOutScores | None = None  # the winner's
    spare: int = 0  # trials that use up no point of the present space: they lie outside it, or repeat another
    optuna_id: int = 0
    distributions: dict[str, str] = field(default_factory=dict)
    budget: float | str | None = None  # the spec's, or that of `--budget`
    trials_from: Literal["default", "spec", "flag"] = "default"  # beside a budget, the default does not count
    scored_with: dict[str, str] = field(default_factory=dict)  # by metric, the fingerprint of its stored scores
    defaults: dict[str, Any] = field(default_factory=dict)  # see `migrations/kept_defaults.py`
    homes: dict[str, str] = field(default_factory=dict)  # once it has moved: each output folder so far, and its workdir
    written_limits: str = ""  # `sweep.limits` in the spec file when that was last run, which shows a later edit
    full_group_size: int | None = None  # that of a budget's full trial of `grpo`: the largest that the study began with

    plain_variant: VariantRecord = field(init=False)
    searched_variants: dict[str, VariantRecord] = field(init=False)  # by key: those that have been set up
    faults: dict[str, str] = field(default_factory=dict)  # by key, why a variant gets no new trials in this run
    eval_rows: str | None = None  # the name of the folder with the rows that all searched variants answer

    def __post_init__(self) -> None:
        self.forget_variants()

    def forget_variants(self) -> None:
        """Leaves the study as one of which no variant has been set up yet."""
        self.plain_variant = VariantRecord(self, PLAIN_KEY, identity=self.identity, defaults=self.defaults)
        self.searched_variants = {}

    @property
    def variants(self) -> list[VariantRecord]:
        """Returns one or more, in the order in which they came."""
        return list(self.searched_variants.values()) or [self.plain_variant]

    def variant(self, key: str) -> VariantRecord:
        """Returns what is stored of a variant.

        One that has no model and no data here shares the plain record, which then holds nothing: a script's variant,
        a child study's, or one that could not be set up.
        """
        return self.searched_variants.get(key, self.plain_variant)

    def weight_of(self, variant: str, params: Mapping[str, Any]) -> float:
        """Returns what a whole trial costs, in the budget's full trials. Without a group size, it has the largest."""
        weight = self.variant(variant).weight
        if self.full_group_size is None:
            return weight
        group_size = params.get("group_size") or self.spec.variant(variant).spec.largest_group_size
        return float(weight * group_size / self.full_group_size)

    def variants_for(self, spec: Spec) -> dict[str, VariantRecord]:
        """Returns by key the stored variants that a run of `spec` goes on with."""
        return {PLAIN_KEY: self.plain_variant} if spec.is_plain else self.searched_variants

    def add_variant(self, key: str, *, parameters: int, cost: float, weight: float) -> None:
        place = len(self.searched_variants)
        record = VariantRecord(self, key, place=place, parameters=parameters, cost=cost, weight=weight)
        self.searched_variants[key] = record

    @property
    def sound_variants(self) -> list[Variant]:
        """Returns the spec's variants that may still get new trials."""
        return [variant for variant in self.spec.variants if variant.key not in self.faults]

    @property
    def spec(self) -> Spec:
        sweep = dict(self.settings["sweep"])
        if self.trials_from == "default" and sweep["trials"] == Sweep.model_fields["trials"].default:
            del sweep["trials"]
        return _parsed(json.dumps(self.settings | {"sweep": sweep}))

    @property
    def folder(self) -> StudyFolder:
        return StudyFolder(Path(self.settings["output_dir"]) / self.name)

    @property
    def asked(self) -> float:
        """Returns how many trials were asked for. It is infinite where the budget alone decides."""
        return math.inf if self.budget is not None and self.trials_from == "default" else self.trials

    @property
    def target(self) -> float:
        """Returns the most trials to sample: those that were asked for, but no more than the space has points."""
        return min(self.asked, sum(space_size(variant.space) for variant in self.sound_variants) + self.spare)

    def dumps(self) -> str:
        body = vars(self) | self.plain_variant.values_of(_PLAIN_VARIANT_KEYS)
        body["variants"] = {dump_variant_key(key): record.to_json() for key, record in self.searched_variants.items()}
        body["test"] = dump_part(self.test)
        if self.confirmation:
            body["confirmation"] = self.confirmation.to_json()
        return json.dumps({key: body[key] for key in STUDY_KEYS})

    @classmethod
    def loads(cls, text: str) -> Self:
        body = json.loads(text)
        fields = {key: body[key] for key in STUDY_KEYS if key not in (*_PLAIN_VARIANT_KEYS, "variants")}
        fields["test"] = load_part(HeldOutScores, body["test"])
        if body["confirmation"]:
            fields["confirmation"] = Confirmation.from_json(body["confirmation"])
        study = cls(**fields)
        plain = {key: body[key] for key in (*_PLAIN_VARIANT_KEYS, "identity", "defaults")}
        study.plain_variant = VariantRecord.from_json(study, PLAIN_KEY, plain)
        for stored_key, entry in body["variants"].items():
            key = load_variant_key(stored_key)
            study.searched_variants[key] = VariantRecord.from_json(study, key, entry)
        return study


@functools.lru_cache(maxsize=256)
def _parsed(settings: str) -> Spec:
    """Returns the same `Spec` for the same settings, so that its variants are built once, however often it is read."""
    return Spec.model_validate(json.loads(settings))
