"""The head that scores a text: seeded, trained whole, and never quantised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from sweeper.models.architectures import HEAD_MODULES
from sweeper.training.sharding import gathered


def configure(config: Any, head: Mapping[str, Any]) -> None:
    names = head["labels"] or ["reward"]
    config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
    config.problem_type = "single_label_classification" if head["labels"] else None
    if not head["encoder"]:
        config.get_text_config().pad_token_id = None  # for now: an embedding would never train that token's row


def _lacks_pooler(path: Path) -> bool:
    """BERT's is not a part of the head, unless it was left out when the model was saved."""
    files = [safe_open(file, "pt") for file in path.glob("model*.safetensors")]
    return bool(files) and not any("pooler." in name for file in files for name in file.keys())  # noqa: SIM118


def unquantised(path: Path) -> list[str]:
    return [*HEAD_MODULES, *[r"\w+\.pooler"] * _lacks_pooler(path)]


def mark(model: Any, path: Path) -> None:
    """Notes the head's modules on the model, as `head_modules`."""
    own = [name for name, part in model.named_children() if part is not model.base_model and list(part.parameters())]
    is_new = getattr(model.base_model, "pooler", None) is not None and _lacks_pooler(path)
    model.head_modules = own + [f"{model.base_model_prefix}.pooler"] * is_new


def seed(model: Any, loading: Mapping[str, Any], number: int, partitioned: bool) -> None:
    """Left to transformers, new weights would depend on how the model was loaded."""
    new = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    random, spread = torch.Generator().manual_seed(number), getattr(model.config, "initializer_range", 0.02)
    for name, parameter in model.named_parameters():
        if name in new and name.startswith(tuple(f"{each}." for each in model.head_modules)):
            with gathered([parameter], partitioned), torch.no_grad():
                if parameter.ndim == 2:
                    parameter.copy_(torch.randn(parameter.shape, generator=random) * spread)
                else:
                    parameter.fill_(name.endswith("weight"))
