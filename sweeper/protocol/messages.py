"""The messages between driver and trial, and how they are read and written."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from sweeper.protocol.checkpoints import SavedCheckpoint
from sweeper.protocol.examples import Examples, Scored
from sweeper.protocol.folders import write_atomically
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.keys import Keyed, dump_part, load_part

VERSION = 1
ATTEMPT_VARIABLE = "SWEEPER_ATTEMPT"
PARAMS_VARIABLE = "SWEEPER_PARAMS"
SEED_VARIABLE = "SWEEPER_SEED"
TRIAL_VARIABLE = "SWEEPER_TRIAL"
TRIAL_DIR_VARIABLE = "SWEEPER_TRIAL_DIR"
CHECKPOINT_DIR_VARIABLE = "SWEEPER_CHECKPOINT_DIR"
HUB_OFFLINE_VARIABLE = "SWEEPER_HF_HUB_OFFLINE"  # the user's own value, for scorers: the ranks run offline
PAIR_LOSSES = "pair_losses"  # a tool's `counts` of the untuned model: the losses of each pair's two answers


State = Literal["waiting", "running", "paused", "complete", "pruned", "diverged", "oom", "failed", "stopped"]
OPEN_STATES = ("waiting", "running", "paused")
Params = dict[str, Any]
FailureKind = Literal["error", "memory", "disk", "checkpoint", "scorer_failed", "scorer_changed"]


@dataclass(frozen=True, kw_only=True)
class ScoringTask(Keyed, keys="weights split quantization into dtype is_merged with_answers probes"):
    """What a worker does in place of training: it scores saved weights, and may merge them first."""

    split: str
    weights: str | None = None  # without any, it scores the untuned model
    quantization: str | None = None  # of the base model, in place of the spec's
    into: str | None = None  # the folder to merge into
    dtype: str | None = None  # in place of the spec's
    is_merged: bool = False  # the weights are a whole model, though the spec trains an adapter
    with_answers: bool = False  # it answers the questions even if no metric needs that
    probes: bool = False  # it only finds out whether the untuned model's sampled answers give `grpo` a signal

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if value or key == "weights"}


@dataclass(frozen=True)
class Selection(Keyed, keys="direction limits"):
    """The settings of `sweep` that choose a script's best evaluation within the limits."""

    direction: Literal["minimize", "maximize"]
    limits: dict[str, dict[str, Any]]  # by metric, its bounds


@dataclass(frozen=True)
class Request(
    Keyed,
    keys="number params spec model_path data_path device world_size micro_batch_size activation_checkpointing "
    "short_of_memory measure_peak measure_baseline checkpoint stay seed metric judged_at resumable errand:tool "
    "saved history workdir loss_sets fingerprints untuned selection checkpointed_share unpacked planned_trials "
    "trials_ahead most_seconds may_compile complete_at",
):
    """What to run. A user's script needs only `params`, `metric`, `judged_at`, `resumable` and `selection`."""

    number: int
    params: Params
    spec: dict[str, Any] | None = None
    model_path: str | None = None
    data_path: str | None = None
    device: str = "cpu"
    world_size: int = 1
    micro_batch_size: int = 1
    activation_checkpointing: bool = False
    short_of_memory: bool = False  # then a new worker evaluates in batches no larger than it trains in
    measure_peak: bool = False  # try the longest micro-batch even if it will clearly fit
    measure_baseline: bool = False
    checkpoint: str | None = None  # relative to the trial's folder, like every path in an event
    stay: bool = False  # afterwards, keep the base model loaded and wait for a successor
    seed: int | None = None  # for the order of examples, the adapters and dropout, in place of the spec's
    metric: str | None = None  # for a script: the objective,
    judged_at: list[float] | None = None  # and the fractions at which it may be pruned
    resumable: bool = False
    tool: ScoringTask | None = None  # with one, nothing is trained
    saved: SavedCheckpoint | None = None  # what is known of `checkpoint`
    history: list[HistoryPoint] | None = None  # the evaluations until then, which may have been rescored since
    workdir: str | None = None  # where scorers run
    loss_sets: dict[str, str] | None = None  # by metric, the folder of its tokens
    fingerprints: dict[str, str] | None = None  # by metric, that of the stored scores
    untuned: dict[str, float] | None = None  # the untuned model's scores, for the limits that are a change from them
    selection: Selection | None = None  # for a script, if limits choose its score
    checkpointed_share: float = 1.0  # of the layers, under `activation_checkpointing`
    unpacked: bool = False  # keep 4-bit weights dequantised, if the memory for that is free
    planned_trials: int = 1  # among so many, the device's spare memory is divided
    trials_ahead: float = 0.0  # about how many more full trials this worker will train,
    most_seconds: float | None = None  # and for how long a budget of device time lets it
    may_compile: bool = True  # not once a trial of the study has crashed with compiled layers
    complete_at: float = 1.0  # the share of its schedule at which the trial is complete

    def to_json(self) -> dict[str, Any]:
        body = super().to_json()
        body["errand"] = dump_part(self.tool)
        body["saved"] = dump_part(self.saved)
        body["selection"] = dump_part(self.selection)
        if self.history is not None:
            body["history"] = [point.to_json() for point in self.history]
        return body

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        fields = dict(body)
        fields["errand"] = load_part(ScoringTask, body.get("errand"))
        fields["saved"] = load_part(SavedCheckpoint, body.get("saved"))
        fields["selection"] = load_part(Selection, body.get("selection"))
        if body.get("history") is not None:
            fields["history"] = [HistoryPoint.from_json(point) for point in body["history"]]
        return super().from_json(fields)


@dataclass(frozen=True)
class Decision(Keyed, keys="answered stop_at state reason pause park"):
    """The driver's standing answer, replaced whole each time."""

    answered: int = 0  # how many of this attempt's evaluations have been judged
    stop_at: int | None = None  # end at this evaluation
    state: State | None = None  # and become this
    reason: str | None = None
    pause: bool = False  # checkpoint and leave
    park: bool = False  # at `stop_at`, checkpoint first: the trial may be promoted


@dataclass(frozen=True)
class Successor(Keyed, keys="attempt"):
    attempt: str


@dataclass(frozen=True)
class Kept(Keyed, keys="first_files copy evaluation"):
    """Describes the copy of a script's folder from its best evaluation within the limits."""

    first_files: list[str]  # what the folder held at the script's first evaluation
    copy: str | None = None  # the name of the copy
    evaluation: dict[str, float] | None = None  # its progress and scores


@dataclass(frozen=True)
class Started(Keyed, keys="world_size wrapper packing trainable_parameters strategy unpacked"):
    world_size: int
    wrapper: str
    packing: bool
    trainable_parameters: int
    strategy: str
    unpacked: bool = False


@dataclass(frozen=True)
class Compilation(Keyed, keys="compiled refusal"):
    """Whether the trial trains with compiled layers."""

    compiled: bool
    refusal: str | None = None  # why not, if it was meant to


@dataclass(frozen=True)
class TrainStep(Keyed, keys="progress metrics examples"):
    progress: float
    metrics: dict[str, float]
    examples: int | None = None


@dataclass(frozen=True)
class Evaluation(Keyed, keys="progress metrics examples eval_tokens example_losses seconds details peak_memory_bytes"):
    """The driver answers each with a decision."""

    progress: float
    metrics: dict[str, float]
    examples: int | None = None
    eval_tokens: int | None = None
    example_losses: list[float] | None = None  # each eval example's summed negative log-likelihood
    seconds: float | None = None
    details: dict[str, Any] | None = None  # the rest of `Examples`
    peak_memory_bytes: int | None = None  # of the attempt so far, on one device

    def scored(self) -> Scored:
        return Scored(self.metrics, Examples.of(self.example_losses, self.details))


@dataclass(frozen=True)
class Samples(Keyed, keys="progress details"):
    """A few answers from the weights of that evaluation, where no metric needs any."""

    progress: float
    details: dict[str, Any]


@dataclass(frozen=True)
class Baseline(Keyed, keys="metrics example_losses example_targets example_groups details"):
    metrics: dict[str, float]
    example_losses: list[float]
    example_targets: list[int] | None = None  # how many tokens each of those sums is over
    example_groups: list[int] | None = None  # examples with equal prompts share a number
    details: dict[str, Any] | None = None


@dataclass(frozen=True)
class Checkpoint(Keyed, keys="path progress cost weights unevaluated"):
    path: str
    progress: float
    cost: float | None = None  # the seconds that saving took
    weights: str | None = None  # the best so far, which it refers to
    unevaluated: bool = False  # its step's evaluation is still to come


@dataclass(frozen=True)
class Leaving(Keyed, keys="progress"):
    """A resumable script was told to save and exit."""

    progress: float


@dataclass(frozen=True)
class Alive(Keyed):
    """Work goes on, though there is nothing to show yet."""


@dataclass(frozen=True)
class Progress(Keyed, keys="stage share"):
    """How far a tool is."""

    stage: str  # losses or answers
    share: float


@dataclass(frozen=True)
class Finished(Keyed, keys="outcome weights reason selected_at"):
    outcome: Literal["complete", "diverged", "stopped", "paused"]
    weights: str | None = None
    reason: str | None = None
    selected_at: float | None = None  # the evaluation that those weights had


@dataclass(frozen=True)
class Failure(Keyed, keys="rank kind message time"):
    """A rank's own account of why it died."""

    rank: int
    kind: FailureKind
    message: str
    time: float


Event = (
    Started
    | Compilation
    | TrainStep
    | Evaluation
    | Samples
    | Baseline
    | Checkpoint
    | Leaving
    | Alive
    | Progress
    | Finished
)
Message = Event | Request | Decision | Successor | Failure | Kept
_EVENTS: dict[str, type[Event]] = {
    "started": Started,
    "compilation": Compilation,
    "step": TrainStep,
    "report": Evaluation,
    "samples": Samples,
    "baseline": Baseline,
    "checkpoint": Checkpoint,
    "leaving": Leaving,
    "alive": Alive,
    "progress": Progress,
    "finished": Finished,
}
_OTHERS = {"request": Request, "verdict": Decision, "successor": Successor, "failure": Failure, "kept": Kept}
_TYPES = {kind: name for name, kind in (_EVENTS | _OTHERS).items()}
M = TypeVar("M", bound=Message)


def encode(message: Message) -> str:
    return json.dumps({"version": VERSION, "type": _TYPES[type(message)], **message.to_json()}) + "\n"


def _decode(kind: type[M], body: dict[str, Any]) -> M:
    if body["version"] > VERSION:
        raise ValueError(f"a message of protocol version {body['version']} needs a newer sweeper")
    return kind.from_json(body)  # type: ignore[return-value]


def write(path: Path, message: Message) -> None:
    write_atomically(path, encode(message))


def read(path: Path, kind: type[M]) -> M | None:
    try:
        return _decode(kind, json.loads(path.read_bytes()))
    except (FileNotFoundError, json.JSONDecodeError):  # a power cut can leave a renamed file empty
        return None


def append(path: Path, event: Event) -> None:
    with path.open("ab") as log:
        log.write(encode(event).encode())
        if isinstance(event, Checkpoint | Finished):
            log.flush()
            os.fsync(log.fileno())


def read_events(path: Path, offset: int) -> list[tuple[Event, int]]:
    """Returns the events on the whole lines after byte `offset`, each with the offset that follows it."""
    events = []
    try:
        with path.open("rb") as log:
            log.seek(offset)
            for line in log:
                if not line.endswith(b"\n"):
                    break
                offset += len(line)
                try:
                    body = json.loads(line)
                except ValueError:  # torn by a full disk or a power cut
                    continue
                if body["type"] in _EVENTS:
                    events.append((_decode(_EVENTS[body["type"]], body), offset))
    except FileNotFoundError:
        pass
    return events
