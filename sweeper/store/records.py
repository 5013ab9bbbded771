"""What is stored. Each record is one JSON document with all of its keys."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from sweeper.protocol.examples import Examples
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.keys import Keyed
from sweeper.protocol.messages import OPEN_STATES, Params, State
from sweeper.spec.settings import Spec, Sweep
from sweeper.spec.space import space_size
from sweeper.spec.variants import Variant
from sweeper.store.schema import BASELINE, VARIANTS

OF_A_VARIANT = (
    "identity", "model_commit", "data", "baseline", "loss_sets", "untuned_asked", "place", "defaults", "data_warnings",
)  # fmt: skip


class _Record(Keyed):
    def dumps(self) -> str:
        return json.dumps(self.to_json())

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls.from_json(json.loads(text))


@dataclass
class StudyRecord(
    _Record,
    keys="name uid settings workdir trials identity created model_commit data baseline parent confirmation spare "
    "optuna_id distributions budget trials_from loss_sets scored_with untuned_asked variants faults eval_rows place "
    "defaults test data_warnings homes written_limits",
):
    name: str
    uid: str
    settings: dict[str, Any]  # the spec, with every default written out and no storage URL
    workdir: str
    trials: int
    identity: dict[str, Any]
    created: float
    model_commit: str | None = None
    data: str | None = None  # the prepared folder's name
    baseline: dict[str, float] | None = None
    parent: str | None = None  # a child study, named `<parent's name>/<purpose>`, holds runs that are not trials
    confirmation: dict[str, Any] | None = None  # the result of `confirm`
    spare: int = 0  # trials that use up no point of the present space: they lie outside it, or repeat another
    optuna_id: int = 0
    distributions: dict[str, str] = field(default_factory=dict)
    budget: float | str | None = None  # the spec's, or that of `--budget`
    trials_from: Literal["default", "spec", "flag"] = "default"  # beside a budget, the default does not count
    loss_sets: dict[str, str] = field(default_factory=dict)  # by metric, the name of the folder with its tokens
    scored_with: dict[str, str] = field(default_factory=dict)  # by metric, the fingerprint of its stored scores
    untuned_asked: int = 0  # how many questions the untuned model was asked
    defaults: dict[str, Any] = field(default_factory=dict)  # those that it began with and that have changed since
    test: dict[str, Any] | None = None  # the winner's `HeldOutScores`
    data_warnings: list[dict[str, Any]] = field(default_factory=list)  # each a `DataWarning`
    homes: dict[str, str] = field(default_factory=dict)  # once it has moved: each output folder so far, and its workdir
    written_limits: str = ""  # `sweep.limits` in the spec file when that was last run, which shows a later edit

    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # by key, what each has of its own: see `of`
    faults: dict[str, str] = field(default_factory=dict)  # by key, why a variant gets no new trials in this run
    eval_rows: str | None = None  # the name of the folder with the rows that all variants answer
    place: int | None = None  # a variant's, in the order in which they came

    def of(self, variant: str) -> "StudyRecord":
        """To be read, as if the study had only that variant."""
        if (own := self.variants.get(variant)) is None:
            return self
        sweep = self.settings["sweep"] | {"start_from": [], "first_is_reference": False}
        fields = {name: own[name] for name in OF_A_VARIANT if name in own}
        return replace(self, settings=self.settings | own["settings"] | {"sweep": sweep}, variants={}, **fields)

    def update(self, variant: str, **fields: Any) -> None:
        (self.variants[variant] if variant in self.variants else vars(self)).update(fields)

    def weight_of(self, variant: str) -> float:
        """What a full trial of it costs, in the budget's full trials."""
        return float(self.variants.get(variant, {}).get("weight", 1.0))

    @property
    def sound_variants(self) -> list[Variant]:
        return [variant for variant in self.spec.variants if variant.key not in self.faults]

    @property
    def baseline_number(self) -> int:
        return BASELINE if self.place is None else VARIANTS - 2 * self.place

    @property
    def questions_number(self) -> int:
        return self.baseline_number - 1

    @property
    def spec(self) -> Spec:
        sweep = dict(self.settings["sweep"])
        if self.trials_from == "default" and sweep["trials"] == Sweep.model_fields["trials"].default:
            del sweep["trials"]
        return Spec.model_validate(self.settings | {"sweep": sweep})

    @property
    def folder(self) -> StudyFolder:
        return StudyFolder(Path(self.settings["output_dir"]) / self.name)

    def lacks_baseline(self, spec: Spec) -> bool:
        """Also where a metric has come since it was measured."""
        return (
            self.baseline is None
            or self.untuned_asked < spec.most_answers
            or bool(spec.measures.keys() - self.baseline)
        )

    @property
    def asked(self) -> float:
        return math.inf if self.budget is not None and self.trials_from == "default" else self.trials

    @property
    def target(self) -> float:
        """The most trials to sample: no more than the space has points. Infinite where the budget alone decides."""
        return min(self.asked, sum(space_size(variant.space) for variant in self.sound_variants) + self.spare)


@dataclass
class TrialRecord(
    _Record,
    keys="number params state reason error retry_of stands_for seed overrides optuna_id value selected_at history "
    "eval_tokens eval_seconds progress points latest peak_memory_bytes seconds lost_seconds spans attempts owner "
    "worker events_read finished started checkpoint kills killed_at stop_requested world_size micro_batch_size "
    "activation_checkpointing hardware ran_out enqueued parked parked_at lost_progress may_redo cut_at optuna_attrs "
    "variant weight",
):
    number: int
    params: Params
    state: State = "waiting"
    reason: str | None = None  # why it is in that state
    error: str | None = None
    retry_of: int | None = None
    stands_for: int | None = None  # in a child study: the parent's trial,
    seed: int | None = None  # another seed,
    overrides: Params = field(default_factory=dict)  # or other `train` settings
    variant: str = ""  # its key
    weight: float = 1.0  # that variant's cost
    optuna_id: int = 0
    enqueued: bool = False
    optuna_attrs: dict[str, Any] = field(default_factory=dict)  # what samplers and pruners noted on it and its study

    value: float | None = None
    selected_at: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)  # progress and each metric, or None if not finite
    eval_tokens: int | None = None
    eval_seconds: float | None = None
    progress: float = 0.0
    points: int = 0  # the length of its curve
    latest: dict[str, float | None] = field(default_factory=dict)  # the last step's metrics
    peak_memory_bytes: int | None = None
    seconds: float = 0.0
    lost_seconds: float = 0.0  # of those, on work that had to be done again
    lost_progress: float = 0.0  # that work
    may_redo: float = (
        0.0  # a resumable script's progress since the last checkpoint that we know of, while it is cut off
    )
    cut_at: list[float] = field(default_factory=list)  # a script's progress each time that it was cut off
    spans: list[dict[str, Any]] = field(default_factory=list)  # each attempt's devices, start and end

    attempts: int = 0
    owner: str | None = None  # the driver of its latest attempt
    worker: str | None = None  # marks that attempt's processes
    events_read: int = 0  # bytes of that attempt's event log that are folded into this record
    finished: dict[str, Any] | None = None  # that attempt's last word
    started: dict[str, Any] | None = None  # and its first
    checkpoint: dict[str, Any] | None = None  # path, progress, points, and the layout that can load it
    parked: bool = False  # paused at an evaluation, until the search promotes it
    parked_at: float = 0.0  # its progress when it last was
    kills: int = 0  # since the last checkpoint
    killed_at: list[float] = field(default_factory=list)  # its progress at the latest kills
    stop_requested: bool = False

    world_size: int | None = None
    micro_batch_size: int | None = None
    activation_checkpointing: bool = False
    hardware: str | None = None  # what the two settings above were fitted to
    ran_out: bool = False  # of memory on that hardware, with larger settings

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def device_seconds(self) -> float:
        return float(sum((span["end"] - span["start"]) * span["count"] for span in self.spans))


@dataclass
class DriverRecord(_Record, keys="id host machine pid born expires stop_requested job store_file folder"):
    id: str
    host: str
    machine: str  # the boot and the pid namespace: where `pid` means something
    pid: int
    born: float  # seconds from boot to the process's start, which tells a reused pid
    expires: float = 0.0  # by the database's clock
    stop_requested: bool = False
    job: str | None = None  # the cluster's job, and how often it had been requeued: 1234/0
    store_file: str | None = None  # the SQLite file that it opened
    folder: str | None = None  # the study's, in the copy of the project that it works in


@dataclass(frozen=True)
class HeldOutScores(Keyed, keys="trial weights digest scored_with examples metrics baseline gain_interval"):
    """What a winner and its untuned model scored on the test set."""

    trial: int
    weights: str  # relative to the study's folder
    digest: str  # of the test set's tokens
    scored_with: dict[str, str]  # the metrics' fingerprints
    examples: int
    metrics: dict[str, float | None]
    baseline: dict[str, float | None]
    gain_interval: list[float] | None


@dataclass(frozen=True)
class Point:
    """One step or evaluation on a trial's curve."""

    values: dict[str, Any]
    examples: Examples | None = None
