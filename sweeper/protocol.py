"""The messages between driver and trial, and every file name under a study's folder.

Each attempt at a trial has a folder of its own. The driver writes a request and its verdicts there; the trial
appends events. Neither ever rewrites the other's files, so either may die at any moment.
"""

import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

VERSION = 1
ATTEMPT_VARIABLE = "SWEEPER_ATTEMPT"
PARAMS_VARIABLE = "SWEEPER_PARAMS"
SEED_VARIABLE = "SWEEPER_SEED"
TRIAL_VARIABLE = "SWEEPER_TRIAL"
TRIAL_DIR_VARIABLE = "SWEEPER_TRIAL_DIR"
NEARLY_DONE = 0.95  # a trial that has come this far has nothing left to save, and a script may never report 1

State = Literal["waiting", "running", "paused", "complete", "pruned", "diverged", "oom", "failed", "stopped"]
OPEN_STATES = ("waiting", "running", "paused")
Params = dict[str, Any]


@dataclass(frozen=True)
class AttemptFolder:
    path: Path

    @property
    def request(self) -> Path:
        return self.path / "request.json"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def verdict(self) -> Path:
        return self.path / "verdict.json"

    @property
    def answers(self) -> Path:
        """Where a script's ranks agree whether to go on."""
        return self.path / "answers"

    @property
    def successor(self) -> Path:
        """Names the attempt that a reused worker serves next."""
        return self.path / "next.json"

    @property
    def exit_status(self) -> Path:
        return self.path / "exit-status"

    @property
    def launcher_log(self) -> Path:
        return self.path / "launcher.log"

    @property
    def orders(self) -> Path:
        """What each node of a Slurm step runs."""
        return self.path / "nodes.json"

    @property
    def notice(self) -> Path:
        """Exists once Slurm has warned the step that it will be pre-empted."""
        return self.path / "notice"

    def arrival(self, node_rank: int) -> Path:
        """Written by each node of a Slurm step as it starts. It holds a port that is free there."""
        return self.path / f"node-{node_rank}"

    @property
    def scratch(self) -> Path:
        """Where checkpoints and weights are written before they are renamed into place."""
        return self.path / "partial"

    @property
    def trial(self) -> "TrialFolder":
        return TrialFolder(self.path.parent)

    def failure(self, rank: int) -> Path:
        return self.path / f"failure-{rank}.json"

    def failures(self) -> list[Path]:
        return list(self.path.glob("failure-*.json"))

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def weights(self, step: int) -> Path:
        return self.path / f"weights-{step}"


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def weights(self) -> Path:
        return self.path / "weights"

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.path / f"attempt-{number}")

    def log(self, rank: int = 0) -> Path:
        return self.path / f"rank-{rank}.log"

    def trace(self, rank: int) -> Path:
        return self.path / f"trace-{rank}.json"

    def snapshots(self) -> list[Path]:
        """Every attempt's checkpoints and candidate weights, whole or not."""
        return [path for path in self.path.glob("attempt-*/*") if path.is_dir()]

    def scratches(self) -> list[Path]:
        return [AttemptFolder(path).scratch for path in self.path.glob("attempt-*")]


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def marker(self) -> Path:
        """Holds the id of the study that owns this folder."""
        return self.path / "study.json"

    @property
    def trials(self) -> Path:
        return self.path / "trials"

    @property
    def data(self) -> Path:
        return self.path / "tokens"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def wandb_log(self) -> Path:
        return self.path / "wandb.log"

    @property
    def confirm(self) -> Path:
        """The folder of the side study that retrains the finalists."""
        return self.path / "confirm"

    @property
    def smoke(self) -> Path:
        return self.path / "smoke"

    @property
    def errands(self) -> Path:
        return self.path / "errands"

    @property
    def slurm(self) -> Path:
        """The batch script, the ids of the jobs that were submitted, and their output."""
        return self.path / "slurm"

    def side(self, name: str) -> "StudyFolder":
        """The folder of the side study called `name`."""
        return StudyFolder(self.path.parent / name)

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / str(number))

    def worker(self, marker: str) -> AttemptFolder:
        """The folder that marks a worker. In a copy of a study, the stored path leads to the original's."""
        stored = Path(marker)
        own = self.trials.joinpath(*stored.parts[-2:])
        return AttemptFolder(stored if stored.resolve() == own.resolve() else own)

    def own_paths(self) -> list[Path]:
        """All that sweeper writes here. The folder may hold a user's own files too."""
        sides = [self.confirm, self.smoke, self.errands, self.slurm]
        return [self.trials, self.data, self.wandb, self.wandb_log, *sides, self.marker]


@dataclass(frozen=True)
class Request:
    """What to run. A user's script needs only `params`, `metric` and `judged_at`."""

    number: int
    params: Params
    spec: dict[str, Any] | None = None
    model_path: str | None = None
    data_path: str | None = None
    device: str = "cpu"
    world_size: int = 1
    micro_batch_size: int = 1
    activation_checkpointing: bool = False
    short_of_memory: bool = False  # then a new worker spends none on speed
    measure_peak: bool = False  # try the longest micro-batch even if it will clearly fit
    measure_baseline: bool = False
    checkpoint: str | None = None  # relative to the trial's folder, like every path in an event
    stay: bool = False  # afterwards, keep the base model loaded and wait for a successor
    seed: int | None = None  # for the order of examples, the adapters and dropout, in place of the spec's
    metric: str | None = None  # for a script: the objective,
    judged_at: list[float] | None = None  # and the fractions at which it may be pruned
    # No training: score `weights` on `split`, perhaps on a base of another `quantization`, or merged `into` a folder.
    errand: dict[str, Any] | None = None


@dataclass(frozen=True)
class Verdict:
    """The driver's standing answer, replaced whole each time."""

    answered: int = 0  # how many of this attempt's reports have been judged
    stop_at: int | None = None  # end for good at this report
    state: State | None = None  # and become this
    reason: str | None = None
    pause: bool = False  # checkpoint and leave


@dataclass(frozen=True)
class Successor:
    attempt: str


@dataclass(frozen=True)
class Started:
    world_size: int
    wrapper: str
    packing: bool
    trainable_parameters: int
    strategy: str


@dataclass(frozen=True)
class Step:
    progress: float
    metrics: dict[str, float]
    examples: int | None = None


@dataclass(frozen=True)
class Report:
    """An evaluation, which the driver answers with a verdict."""

    progress: float
    metrics: dict[str, float]
    examples: int | None = None
    eval_tokens: int | None = None
    example_losses: list[float] | None = None  # each eval example's summed negative log-likelihood
    seconds: float | None = None


@dataclass(frozen=True)
class Baseline:
    metrics: dict[str, float]
    example_losses: list[float]
    example_targets: list[int] | None = None  # how many tokens each of those sums is over
    example_groups: list[int] | None = None  # examples with equal prompts share a number


@dataclass(frozen=True)
class Checkpoint:
    path: str
    progress: float


@dataclass(frozen=True)
class Alive:
    """Work goes on, though there is nothing to show yet."""


@dataclass(frozen=True)
class Finished:
    outcome: Literal["complete", "diverged", "stopped", "paused"]
    weights: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Failure:
    """A rank's own account of why it died."""

    rank: int
    kind: Literal["error", "memory", "disk", "checkpoint"]
    message: str
    time: float


Event = Started | Step | Report | Baseline | Checkpoint | Alive | Finished
Message = Event | Request | Verdict | Successor | Failure
_EVENTS: dict[str, type[Event]] = {kind.__name__.lower(): kind for kind in Event.__args__}
M = TypeVar("M", bound=Message)


def perplexity(eval_loss: float) -> float:
    return math.inf if eval_loss > 700 else math.exp(eval_loss)  # beyond that, `exp` raises


def judged_fraction(fractions: Sequence[float], before: float, progress: float) -> float | None:
    """The fraction at which a report is judged, if it is the first at or past one."""
    crossed = [at for at in fractions if before < at - 1e-9 <= progress]
    return crossed[-1] if crossed and progress < NEARLY_DONE else None


def divergence_reason(
    metric: str, metrics: Mapping[str, float], untuned_loss: float | None, first_loss: float | None
) -> str | None:
    """Whether an evaluation shows that training has blown up. A script waits for the verdict on one that does."""
    for name in ("eval_loss", metric):
        if name in metrics and not math.isfinite(metrics[name]):
            return f"{name} became {metrics[name]}"
    loss = metrics.get("eval_loss", -math.inf)
    if untuned_loss is not None:
        if loss > max(2 * untuned_loss, untuned_loss + 2):
            return f"eval_loss exploded to {loss:.4g}; the untuned model has {untuned_loss:.4g}"
    elif first_loss is not None and loss > max(10 * first_loss, first_loss + 10):  # a script's scale is unknown
        return f"eval_loss exploded from {first_loss:.4g} to {loss:.4g}"
    return None


def encode(message: Message) -> str:
    return json.dumps({"version": VERSION, "type": type(message).__name__.lower(), **asdict(message)}) + "\n"


def _decode(kind: type[M], body: dict[str, Any]) -> M:
    if body["version"] > VERSION:
        raise ValueError(f"a message of protocol version {body['version']} needs a newer sweeper")
    return kind(**{item.name: body[item.name] for item in fields(kind) if item.name in body})


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
    """The whole lines after byte `offset`, each with the offset that follows it."""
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
