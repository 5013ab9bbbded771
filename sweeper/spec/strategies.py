"""What each `resources.strategy` implies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    name: str
    is_sharded: bool = False  # the gradients and the optimiser's state, at least
    shards_weights: bool = False
    zero_stage: int = 0  # under DeepSpeed
    splits_layers: bool = False  # one process, with a part of the layers on each of the trial's GPUs
    offloads: tuple[str, ...] = ()  # the values of `resources.offload` that it takes,
    suggested: tuple[str, ...] = ()  # and those that `plan` tries

    @property
    def is_fsdp(self) -> bool:
        return self.shards_weights and not self.zero_stage

    @property
    def is_whole(self) -> bool:
        """Tells whether each device has all of the model and its optimiser, with no library's hooks in its layers."""
        return not (self.is_sharded or self.splits_layers)

    @property
    def needs_gpus(self) -> bool:
        return self.is_fsdp  # on the CPU, accelerate would silently run DDP

    def suits(self, gpus: int) -> bool:
        """Tells whether it can run a trial that has so many GPUs."""
        if self.splits_layers:
            return gpus > 1
        return gpus > 0 or not self.needs_gpus

    def can_load(self, quantization: str) -> bool:
        return not (self.shards_weights and quantization == "int8")

    def is_reusable(self, method: str) -> bool:
        """Tells whether a trial leaves the base model as it was loaded, for the next one."""
        return method == "lora" and not self.is_sharded

    def checkpoint_layout(self, offload: str, ranks: int) -> str:
        """Names what a trial must keep to load its checkpoint.

        A sharded checkpoint loads only as it was saved. Any other loads on any number of ranks.
        """
        if self.is_sharded:
            return f"{self.name}/{offload}/{ranks}"
        return "ddp"


_ALL = (
    Strategy("ddp"),
    Strategy("layers", splits_layers=True),
    Strategy("zero2", is_sharded=True, zero_stage=2, offloads=("optimizer",), suggested=("optimizer",)),
    Strategy("fsdp", is_sharded=True, shards_weights=True, offloads=("all",)),
    Strategy(
        "zero3", is_sharded=True, shards_weights=True, zero_stage=3, offloads=("optimizer", "all"), suggested=("all",)
    ),
)
STRATEGIES = {strategy.name: strategy for strategy in _ALL}
