"""Reads the sharding and offload out of an accelerate or DeepSpeed file. Nothing else in such a file is used."""

from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.loading import document as documents
from sweeper.spec.loading.document import Document


def apply(document: Document) -> None:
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
    config = documents.from_file(path)
    if "zero_optimization" in config.values:
        return _from_deepspeed(config)
    kind = str(config.get("distributed_type")).upper()
    if kind in ("NO", "MULTI_GPU", "MULTI_CPU"):
        return "ddp", "none"
    if kind == "FSDP":
        return "fsdp", "all" if config.get("fsdp_config", "fsdp_offload_params") is True else "none"
    if kind != "DEEPSPEED":
        raise config.error(
            ("distributed_type",),
            "expected DeepSpeed's zero_optimization, or accelerate's distributed_type: MULTI_GPU, FSDP or DEEPSPEED.",
        )
    if nested := config.get("deepspeed_config", "deepspeed_config_file"):
        beside = path.parent / str(nested)
        return _from_deepspeed(documents.from_file(beside if beside.exists() else Path(str(nested))))
    found = (config.get("deepspeed_config", name) for name in ("offload_optimizer_device", "offload_param_device"))
    return _zero(path.name, config.get("deepspeed_config", "zero_stage"), *found)


def _from_deepspeed(config: Document) -> tuple[str, str]:
    found = (config.get("zero_optimization", name, "device") for name in ("offload_optimizer", "offload_param"))
    return _zero(config.name, config.get("zero_optimization", "stage"), *found)


def _zero(name: str, stage: Any, *devices: Any) -> tuple[str, str]:
    if stage not in (2, 3, "2", "3"):
        raise InputError(f"{name}: the ZeRO stage must be 2 or 3, not {stage}.")
    if "nvme" in devices:
        raise InputError(f"{name}: offload to NVMe is not supported. Offload to cpu.")
    optimizer, parameters = (device == "cpu" for device in devices)
    return f"zero{int(stage)}", "all" if parameters and int(stage) == 3 else "optimizer" if optimizer else "none"
