"""Reads the sharding and offload out of an accelerate or DeepSpeed file. Nothing else in such a file is used."""

from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.loading import document as documents
from sweeper.spec.loading.document import Document


def apply(document: Document) -> None:
    """Sets `strategy` and `offload` from `resources.launch_config`, and refuses values that contradict it."""
    key = ("resources", "launch_config")
    name = document.get(*key)
    if not isinstance(name, str):
        return
    path = document.base_of(key) / Path(name).expanduser()
    if not path.is_file():
        raise document.error(key, f"{path} does not exist.")
    resources = document.values["resources"]
    resources["launch_config"] = str(path.resolve())
    for setting, value in zip(("strategy", "offload"), _sharding(path), strict=True):
        if resources.setdefault(setting, value) != value:
            raise document.error(
                ("resources", setting),
                f"resources.{setting} is {resources[setting]}, but {path.name} says {value}. Remove one.",
            )


def _sharding(path: Path) -> tuple[str, str]:
    """Returns the strategy and the offload that the file asks for."""
    config = documents.from_file(path)
    if "zero_optimization" in config.values:
        return _from_deepspeed(config)
    kind = str(config.get("distributed_type")).upper()
    if kind in ("NO", "MULTI_GPU", "MULTI_CPU"):
        return "ddp", "none"
    if kind == "FSDP":
        if config.get("fsdp_config", "fsdp_offload_params") is True:
            return "fsdp", "all"
        return "fsdp", "none"
    if kind != "DEEPSPEED":
        raise config.error(
            ("distributed_type",),
            "expected DeepSpeed's zero_optimization, or accelerate's distributed_type: MULTI_GPU, FSDP or DEEPSPEED.",
        )
    if nested := config.get("deepspeed_config", "deepspeed_config_file"):
        nested_path = path.parent / str(nested)
        if not nested_path.exists():
            nested_path = Path(str(nested))  # from the working directory
        return _from_deepspeed(documents.from_file(nested_path))
    return _zero(
        path.name,
        stage=config.get("deepspeed_config", "zero_stage"),
        optimizer_device=config.get("deepspeed_config", "offload_optimizer_device"),
        parameter_device=config.get("deepspeed_config", "offload_param_device"),
    )


def _from_deepspeed(config: Document) -> tuple[str, str]:
    return _zero(
        config.name,
        stage=config.get("zero_optimization", "stage"),
        optimizer_device=config.get("zero_optimization", "offload_optimizer", "device"),
        parameter_device=config.get("zero_optimization", "offload_param", "device"),
    )


def _zero(file_name: str, *, stage: Any, optimizer_device: Any, parameter_device: Any) -> tuple[str, str]:
    """Returns the strategy and the offload for these ZeRO settings."""
    if stage not in (2, 3, "2", "3"):
        raise InputError(f"{file_name}: the ZeRO stage must be 2 or 3, not {stage}.")
    if "nvme" in (optimizer_device, parameter_device):
        raise InputError(f"{file_name}: offload to NVMe is not supported. Offload to cpu.")
    strategy = f"zero{int(stage)}"
    if parameter_device == "cpu" and strategy == "zero3":
        return strategy, "all"
    if optimizer_device == "cpu":
        return strategy, "optimizer"
    return strategy, "none"
