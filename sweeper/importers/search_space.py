"""Puts a search around a converted config, which becomes the first trial."""

from typing import Any

from sweeper.importers.draft import Draft


def search_around(draft: Draft, budget: int) -> None:
    """Moves hyperparameters from `train` to `search`, and their values to the first point."""
    space = _space_around(draft.settings)
    if "lora_r" in space:
        _tie_alpha_to_rank(draft)
    first_point = {}
    for name, values in space.items():
        first_point[name] = draft.settings.pop(f"train.{name}")
        draft.set(f"search.{name}", values)
    draft.set("sweep.budget", budget, "full trials' worth of training; or device time, such as 12h")
    draft.set("sweep.start_from", [first_point], "the config")
    draft.set("sweep.first_is_reference", True, "it is never stopped early, and the winner is compared with it")


def _space_around(settings: dict[str, Any]) -> dict[str, Any]:
    space: dict[str, Any] = {"learning_rate": _log_range_around(settings["train.learning_rate"], factor=5)}
    if "train.beta" in settings:
        space["beta"] = _log_range_around(settings["train.beta"], factor=4)
    if "train.group_size" in settings:
        temperature = settings["train.temperature"]
        space["temperature"] = {"low": round(0.7 * temperature, 4), "high": round(1.2 * temperature, 4)}
        space["group_size"] = [size for size in _halved_and_doubled(settings["train.group_size"]) if size > 1]
    elif "train.beta" not in settings:
        space["weight_decay"] = {"low": 0.0, "high": 2 * settings["train.weight_decay"] or 0.1}
    if "train.lora_r" in settings:
        space["lora_r"] = _halved_and_doubled(settings["train.lora_r"])
    if "train.max_steps" not in settings:  # With fixed steps, other batch sizes would see unequal data.
        space["batch_size"] = _halved_and_doubled(settings["train.batch_size"])
    return space


def _log_range_around(value: float, factor: int) -> dict[str, Any]:
    return {"low": float(f"{value / factor:.3g}"), "high": float(f"{value * factor:.3g}"), "log": True}


def _halved_and_doubled(value: int) -> list[int]:
    return sorted({max(1, value // 2), value, 2 * value})


def _tie_alpha_to_rank(draft: Draft) -> None:
    """Writes alpha as a multiple of the rank, where that is exact and keeps the adapters' scale."""
    rank = draft.settings["train.lora_r"]
    alpha = draft.settings["train.lora_alpha"]
    multiple = f"{alpha / rank:.6f}".rstrip("0").rstrip(".")
    if float(multiple) * rank == alpha and not draft.settings.get("train.use_rslora"):
        draft.set("train.lora_alpha", f"{multiple}r", f"{alpha:g} at rank {rank}; other ranks keep that scale")
