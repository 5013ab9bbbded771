"""The `resources` section."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from sweeper.spec.strategies import STRATEGIES, Strategy
from sweeper.spec.values import AutoSwitch, Count, Duration, Section, Size, Text, Texts, Whole, either


def _distinct(devices: Any) -> Any:
    if isinstance(devices, list) and len(set(devices)) < len(devices):
        raise ValueError("names a GPU twice")
    return devices


def _one_line(text: str) -> str:
    if re.search(r'[\x00-\x1f"\\]', text):
        raise ValueError("goes on an #SBATCH line, so it cannot hold a line break, a double quote or a backslash")
    return text


def _time_limit(text: str) -> str:
    """Returns a time that Slurm takes as it is, and a duration such as `12h` as Slurm's minutes."""
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        return text
    try:
        seconds = TypeAdapter(Duration).validate_python(text)
    except ValueError:
        raise ValueError("must be a time such as 12h, 12:00:00 or 2-00:00:00") from None
    return str(math.ceil(seconds / 60))


_Line = Annotated[Text, AfterValidator(_one_line)]
_Option = Annotated[_Line, Field(pattern=r"^-[-\w]"), either("one option on one line, such as --qos=long")]


class Slurm(Section):
    nodes: Count = 1
    """Nodes in the allocation."""
    gpus_per_node: Annotated[Whole, Field(ge=0)] = 1
    """0 asks for none. A GPU option in `sbatch_args` replaces it."""
    time: Annotated[str, AfterValidator(_time_limit)] = "12:00:00"
    """Each run's limit, as Slurm writes it or as `12h`. The job requeues itself."""
    partition: _Line | None = None
    """The cluster's default, if left out."""
    account: _Line | None = None
    """The account to charge."""
    setup: Texts = Field(default=[])
    """Shell lines that run first, such as `module load cuda`. They are copied as they are."""
    sbatch_args: list[_Option] = Field(default=[])
    """More options, such as `--qos=long`. They come last, so they win."""


class Resources(Section):
    devices: Annotated[
        Annotated[str, Field(pattern=r"^(auto|gpu|cpu(:[1-9]\d*)?)$")]
        | Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=1)],
        either("auto, gpu, cpu, cpu:N, or a list of GPU numbers such as [0, 1]"),
        AfterValidator(_distinct),
    ] = "auto"
    """`auto` is every visible GPU, else the CPU. `gpu` insists on GPUs. `[0, 1, 4]` counts among the visible ones.
    `cpu:2` is two CPU ranks."""
    devices_per_trial: Annotated[Count | Literal["all"], either("a number of devices, or all")] = 1
    """How many devices a trial gets, or `all`. Trials run side by side on disjoint devices."""
    trials_per_device: Annotated[
        Literal["auto"] | Annotated[Count, Field(le=64)], either("auto or a number of trials, up to 64")
    ] = "auto"
    """How many one-device trials run on each GPU at once. `auto` adds one at a time, while their measured memory fits
    and their throughput still rises."""
    strategy: Literal[tuple(STRATEGIES)] = "ddp"  # type: ignore[valid-type]
    """How a multi-GPU trial shares the model: by data parallelism, by layers, or sharded by FSDP or DeepSpeed ZeRO."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is offloaded to CPU memory: `optimizer` with ZeRO, `all` with `zero3` or `fsdp`."""
    launch_config: Text | None = None
    """An accelerate YAML or DeepSpeed JSON file. It gives `strategy` and `offload`, never hyperparameters."""
    micro_batch_size: Annotated[Literal["auto"] | Count, either("auto or a number of examples")] = "auto"
    """The most examples in one forward pass on one rank. `auto` starts from an estimate, and halves it when
    memory runs out."""
    activation_checkpointing: AutoSwitch = "auto"
    """Gradient checkpointing. `auto` turns it on only when a micro-batch of one does not fit, or by the estimate would
    not, and then only in as many layers as that takes."""
    packing: AutoSwitch = "auto"
    """Lay a micro-batch's examples end to end instead of padding them, with a beginning that they share only once.
    Changes speed, never the score. `auto` packs the batches that gain."""
    compile: AutoSwitch = "auto"
    """Train with compiled layers, once they have given the plain ones' loss and gradients. `auto` compiles when the
    study is long enough to repay it."""
    reuse_workers: AutoSwitch = "auto"
    """Keep the base model loaded between trials. `auto` does so for LoRA under `ddp` or `layers`."""
    max_memory: Size | None = None
    """A trial's memory limit on each device, such as `40GiB`. On the CPU, each rank's resident memory."""
    profiler: bool = False
    """Write a torch profiler trace of a few steps into each trial's folder."""
    slurm: Slurm | None = None
    """The allocation that `sweeper submit` asks for."""

    def capped(self, device_bytes: int) -> int:
        """Returns how much of that memory `max_memory` allows."""
        return min(device_bytes, self.max_memory or device_bytes)

    @property
    def wants_cpu(self) -> bool:
        return str(self.devices).startswith("cpu")

    @property
    def parallelism(self) -> Strategy:
        return STRATEGIES[self.strategy]
