"""The head that scores a text: seeded, trained whole, and never quantised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from sweeper.data.summary import HeadFacts
from sweeper.models.architectures import HEAD_MODULES
from sweeper.training.modeling.partitions import gathered


def configure(config: Any, head: HeadFacts, problem_type: str | None) -> None:
    names = head.labels or ["score" if problem_type else "reward"]
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = problem_type
    if not head.is_encoder:
        config.get_text_config().pad_token_id = None  # while it loads: an embedding would never train that token's row


def _lacks_pooler(path: Path) -> bool:
    """Tells whether the model was saved without BERT's pooler, which is then new, and a part of the head."""
    names = []
    for file in path.glob("model*.safetensors"):
        names += safe_open(file, "pt").keys()
    return bool(names) and not any("pooler." in name for name in names)


def unquantised(path: Path) -> list[str]:
    """Returns patterns for the head's modules."""
    if _lacks_pooler(path):
        return [*HEAD_MODULES, r"\w+\.pooler"]
    return list(HEAD_MODULES)


def mark(model: Any, path: Path) -> None:
    """Notes the head's modules on the model, as `head_modules`."""
    model.head_modules = [
        name for name, child in model.named_children() if child is not model.base_model and list(child.parameters())
    ]
    if getattr(model.base_model, "pooler", None) is not None and _lacks_pooler(path):
        model.head_modules.append(f"{model.base_model_prefix}.pooler")


def seed(model: Any, head: HeadFacts, loading: Mapping[str, Any], study_seed: int, partitioned: bool) -> None:
    """Initialises the head's new weights. Left to transformers, they would depend on how the model was loaded."""
    new_names = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    head_prefixes = tuple(f"{module}." for module in model.head_modules)
    random = torch.Generator().manual_seed(study_seed)
    spread = getattr(model.config, "initializer_range", 0.02)
    # A decoder's states are large, so a regression's first answers would be noise far beyond its labels' spread.
    ends_at_zero = head.label_spread is not None and not head.is_encoder
    for name, parameter in model.named_parameters():
        if name in new_names and name.startswith(head_prefixes):
            with gathered([parameter], partitioned), torch.no_grad():
                if parameter.ndim == 2 and len(parameter) == 1 and ends_at_zero:
                    parameter.zero_()
                elif parameter.ndim == 2:
                    parameter.copy_(torch.randn(parameter.shape, generator=random) * spread)
                else:
                    parameter.fill_(name.endswith("weight"))  # a norm's scale is 1, and a bias is 0
