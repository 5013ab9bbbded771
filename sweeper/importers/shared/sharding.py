"""Carries over a config's `deepspeed` and `fsdp` keys as a strategy."""

from dataclasses import dataclass

from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.values import Whole

_DEEPSPEED_STRATEGIES = {1: "zero2", 2: "zero2", 3: "zero3"}  # by ZeRO's stage
_DEEPSPEED_HYPERPARAMETERS = (
    "optimizer", "scheduler", "gradient_clipping", "train_batch_size", "gradient_accumulation_steps",
)  # fmt: skip


@dataclass(frozen=True)
class _Sharding:
    strategy: str
    offload: str


def carry_sharding(draft: Draft, config: Config) -> None:
    """Sets the strategy and the offload. The optimiser, the adapters and the quantisation must be set first."""
    key = config.first_written("deepspeed", "fsdp", "fsdp_config")
    sharding = _deepspeed(draft, config) if key == "deepspeed" else _fsdp(config)
    config.skip("deepspeed", "fsdp", "fsdp_config", "fsdp_version", "fsdp_final_state_dict_type")
    if sharding is None:
        return
    obstacle = _what_cannot_be_sharded(draft, sharding.strategy)
    if obstacle:
        why = f"{sharding.strategy} cannot shard {obstacle} here, so each device holds the whole model."
        draft.lose(config, key, why)
        return
    optimizer = draft.settings["train.optimizer"]
    if not optimizer.startswith("adamw_torch"):
        why = f"{sharding.strategy} cannot shard {optimizer} here, and uses AdamW."
        draft.lose(config, config.first_written("optimizer", "optim"), why)
        draft.set("train.optimizer", "adamw_torch_fused")
    draft.set("resources.strategy", sharding.strategy)
    if sharding.offload in STRATEGIES[sharding.strategy].offloads:
        draft.set("resources.offload", sharding.offload)
    draft.set("resources.devices_per_trial", "all")


def _what_cannot_be_sharded(draft: Draft, strategy_name: str) -> str | None:
    strategy = STRATEGIES[strategy_name]
    if draft.objective == "grpo":
        return "GRPO's sampling"
    if strategy.shards_weights and draft.settings.get("train.use_dora"):
        return "DoRA"
    if not strategy.can_load(draft.settings["model.quantization"]):
        return "int8 weights"
    if "adamw" not in draft.settings["train.optimizer"]:
        return str(draft.settings["train.optimizer"])
    return None


def _deepspeed(draft: Draft, config: Config) -> _Sharding | None:
    settings = _deepspeed_settings(draft, config)
    if settings is None:
        return None
    for key in _DEEPSPEED_HYPERPARAMETERS:
        if settings.raw(key) not in (None, "auto"):
            draft.lose(settings, key, "only the sharding is read from DeepSpeed's settings.")
    zero = settings.section("zero_optimization")
    stage = zero.get("stage", Whole, 0)
    offloads_optimizer = zero.section("offload_optimizer").text("device", "none") != "none"
    offloads_weights = zero.section("offload_param").text("device", "none") != "none"
    if stage not in _DEEPSPEED_STRATEGIES:
        return None
    if offloads_weights and stage == 3:
        offload = "all"
    elif offloads_optimizer:
        offload = "optimizer"
    else:
        offload = "none"
    return _Sharding(_DEEPSPEED_STRATEGIES[stage], offload)


def _deepspeed_settings(draft: Draft, config: Config) -> Config | None:
    """Returns DeepSpeed's own settings, which are either under the key or in the file that it names."""
    given = config.raw("deepspeed")
    if not given:
        return None
    if isinstance(given, dict):
        return config.section("deepspeed")
    path = config.path(config.required("deepspeed", "DeepSpeed's file"))
    if not path.is_file():
        draft.lose(config, "deepspeed", "its file is not here. If the model needs sharding, set resources.strategy.")
        return None
    return Config.read(path)


def _fsdp(config: Config) -> _Sharding | None:
    options = str(config.raw("fsdp") or "").lower()
    has_section = isinstance(config.raw("fsdp_config"), dict)
    if "no_shard" in options or not (options or has_section):
        return None
    if "offload" in options:
        return _Sharding("fsdp", offload="all")
    if has_section:
        section = config.section("fsdp_config")
        if section.switch(section.first_written("offload_params", "fsdp_offload_params")):
            return _Sharding("fsdp", offload="all")
    return _Sharding("fsdp", offload="none")
