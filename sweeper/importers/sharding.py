"""A config's `deepspeed` and `fsdp` keys as a strategy."""

from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.values import Whole


def carry_sharding(out: Conversion, config: Config) -> None:
    """Needs the optimiser, the adapters and the quantisation."""
    name = config.first("deepspeed", "fsdp", "fsdp_config")
    found, offload = _deepspeed(out, config) if name == "deepspeed" else _fsdp(config)
    config.skip("deepspeed", "fsdp", "fsdp_config", "fsdp_version", "fsdp_final_state_dict_type")
    strategy, settings = STRATEGIES[found], out.settings
    if not strategy.is_sharded:
        return
    optimizer, has_dora = settings["train.optimizer"], settings.get("train.use_dora")
    loads = strategy.can_load(settings["model.quantization"]) and not (strategy.shards_weights and has_dora)
    if "adamw" not in optimizer or not loads:
        what = optimizer if loads else "DoRA" if has_dora else "int8 weights"
        out.lose(config, name, f"{found} cannot shard {what} here, so each device holds the whole model.")
        return
    if not optimizer.startswith("adamw_torch"):
        out.lose(config, config.first("optimizer", "optim"), f"{found} cannot shard {optimizer} here, and uses AdamW.")
        out.set("train.optimizer", "adamw_torch_fused")
    out.set("resources.strategy", found)
    out.set("resources.offload", offload if offload in strategy.offloads else None)
    out.set("resources.devices_per_trial", "all")


def _deepspeed(out: Conversion, config: Config) -> tuple[str, str]:
    if isinstance(given := config.raw("deepspeed"), dict):
        file = config.section("deepspeed")
    elif not given:
        return "ddp", "none"
    elif (path := config.path(config.text("deepspeed"))).is_file():
        file = Config.read(path)
    else:
        out.lose(config, "deepspeed", "its file is not here. If the model needs sharding, set resources.strategy.")
        return "ddp", "none"
    for name in ("optimizer", "scheduler", "gradient_clipping", "train_batch_size", "gradient_accumulation_steps"):
        if file.raw(name) not in (None, "auto"):
            out.lose(file, name, "only the sharding is read from DeepSpeed's settings.")
    zero = file.section("zero_optimization")
    stage = zero.get("stage", Whole, 0)
    optimizer, weights = (
        zero.section(name).text("device", "none") != "none" for name in ("offload_optimizer", "offload_param")
    )
    strategy = "zero3" if stage == 3 else "zero2" if stage in (1, 2) else "ddp"
    return strategy, "all" if weights and stage == 3 else "optimizer" if optimizer else "none"


def _fsdp(config: Config) -> tuple[str, str]:
    options = str(config.raw("fsdp") or "").lower()
    if "no_shard" in options or not (options or isinstance(config.raw("fsdp_config"), dict)):
        return "ddp", "none"
    more = config.section("fsdp_config") if isinstance(config.raw("fsdp_config"), dict) else None
    offloads = "offload" in options or (more and more.switch(more.first("offload_params", "fsdp_offload_params")))
    return "fsdp", "all" if offloads else "none"
