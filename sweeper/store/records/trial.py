"""A stored trial, and its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from sweeper.protocol.checkpoints import SavedCheckpoint
from sweeper.protocol.examples import Examples
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.keys import dump_part, load_part
from sweeper.protocol.messages import OPEN_STATES, Finished, Params, Started, State
from sweeper.protocol.spans import Span
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records.document import Document, dump_variant_key, load_variant_key


@dataclass
class TrialRecord(
    Document,
    keys="number params state reason error retry_of stands_for seed overrides optuna_id value selected_at history "
    "eval_tokens eval_seconds progress points latest peak_memory_bytes seconds lost_seconds spans attempts owner "
    "worker events_read finished started checkpoint kills killed_at stop_requested world_size micro_batch_size "
    "activation_checkpointing hardware ran_out enqueued parked parked_at lost_progress may_redo cut_at optuna_attrs "
    "variant weight checkpointed_share unpacked compiled crashed_compiled",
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
    variant: str = PLAIN_KEY  # its key
    weight: float = 1.0  # that variant's cost
    optuna_id: int = 0
    enqueued: bool = False
    optuna_attrs: dict[str, Any] = field(default_factory=dict)  # what samplers and pruners noted on it and its study

    value: float | None = None
    selected_at: float | None = None
    history: list[HistoryPoint] = field(default_factory=list)
    eval_tokens: int | None = None
    eval_seconds: float | None = None
    progress: float = 0.0
    points: int = 0  # the length of its curve
    latest: dict[str, float | None] = field(default_factory=dict)  # the last step's metrics
    peak_memory_bytes: int | None = None
    seconds: float = 0.0
    lost_seconds: float = 0.0  # of those, on work that had to be done again
    lost_progress: float = 0.0  # that work
    may_redo: float = 0.0  # while a resumable script is cut off: its progress since the last checkpoint that we know of
    cut_at: list[float] = field(default_factory=list)  # a script's progress each time that it was cut off
    spans: list[Span] = field(default_factory=list)  # one for each attempt

    attempts: int = 0
    owner: str | None = None  # the driver of its latest attempt
    worker: str | None = None  # marks that attempt's processes
    events_read: int = 0  # bytes of that attempt's event log that are folded into this record
    finished: Finished | None = None  # that attempt's last word
    started: Started | None = None  # and its first
    checkpoint: SavedCheckpoint | None = None
    parked: bool = False  # paused at an evaluation, until the search promotes it
    parked_at: float = 0.0  # its progress when it last was
    kills: int = 0  # since the last checkpoint
    killed_at: list[float] = field(default_factory=list)  # its progress at the latest kills
    stop_requested: bool = False

    world_size: int | None = None
    micro_batch_size: int | None = None
    activation_checkpointing: bool = False
    checkpointed_share: float = 1.0  # of the layers, under `activation_checkpointing`
    unpacked: bool = False  # whether its 4-bit weights may stay dequantised
    hardware: str | None = None  # what the four settings above were fitted to
    ran_out: bool = False  # of memory on that hardware, with larger settings
    compiled: bool = False  # whether it last trained with compiled layers
    crashed_compiled: bool = False  # whether an attempt crashed that had them on

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def device_seconds(self) -> float:
        return float(sum(span.device_seconds for span in self.spans))

    @property
    def saved_progress(self) -> float:
        """Returns how far its last checkpoint is, or 0 without one."""
        return self.checkpoint.progress if self.checkpoint else 0.0

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "variant": dump_variant_key(self.variant),
            "history": [point.to_json() for point in self.history],
            "spans": [span.to_json() for span in self.spans],
            "finished": dump_part(self.finished),
            "started": dump_part(self.started),
            "checkpoint": dump_part(self.checkpoint),
        }

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        parts = {
            "variant": load_variant_key(body["variant"]),
            "history": [HistoryPoint.from_json(point) for point in body["history"]],
            "spans": [Span.from_json(span) for span in body["spans"]],
            "finished": load_part(Finished, body["finished"]),
            "started": load_part(Started, body["started"]),
            "checkpoint": load_part(SavedCheckpoint, body["checkpoint"]),
        }
        return super().from_json({**body, **parts})


@dataclass(frozen=True)
class Point:
    """One step or evaluation on a trial's curve."""

    values: dict[str, Any]
    examples: Examples | None = None
