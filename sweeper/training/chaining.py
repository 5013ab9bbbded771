"""Goes on from an earlier adapter. It stays frozen beside the base model's layers, and is saved with the new one.

Two adapters side by side are one of a higher rank, exactly. Merging it into 4-bit weights would round it away.
"""

import functools
import json
import math
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from sweeper.spec.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_config
from sweeper.spec.trial import TrialSettings
from sweeper.training import model as models
from sweeper.training.kernels import layers
from sweeper.training.sharding import gathered

_PREFIX = "base_model.model."
_DOWN, _UP, _ROWS = ".lora_A.weight", ".lora_B.weight", ".trainable_tokens_delta"


def _path(key: str) -> str:
    return re.sub(r"\.(token_adapter|base_layer|original_module|modules_to_save)\b", "", key.removeprefix(_PREFIX))


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((own for name, own in patterns if re.fullmatch(rf"(.*\.)?({name})", layer)), config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


class EarlierAdapter:
    def __init__(self, folder: Path, base: Any) -> None:
        """Raises ValueError if it is not one of this model."""
        self.config, self.base, tensors = read_config(folder), base, load_file(folder / ADAPTER_WEIGHTS)
        modules = dict(base.named_modules())
        heads = (*getattr(base, "head_modules", ()), "lm_head")  # a model for another objective has another
        self.pairs: dict[str, tuple[torch.Tensor, torch.Tensor, float]] = {}
        self.others: dict[str, torch.Tensor] = {}
        for key, tensor in tensors.items():
            layer = (
                _path(key).removesuffix(_DOWN).removesuffix(_UP) if ".lora_" in key else _path(key).rpartition(".")[0]
            )
            module, is_head = modules.get(layer), layer.partition(".")[0] in heads
            if "lora_embedding" in key:
                raise ValueError(f"it adapts the embedding {layer.rpartition('.')[0]}, which is no linear layer")
            if module is None and not is_head:
                raise ValueError(f"this model has no layer {layer}")
            if module is not None and key.endswith(_DOWN):
                up = tensors[key.removesuffix(_DOWN) + _UP]
                if (sizes := _sizes(module)) != (tensor.shape[1], len(up)):
                    raise ValueError(f"its {layer} has the sizes {tensor.shape[1], len(up)}, and the model's {sizes}")
                self.pairs[layer] = tensor.float(), up.float(), _scale(self.config, layer, len(tensor))
            elif module is not None and not key.endswith(_UP):
                self.others[key] = tensor
        for key in [key for key in self.others if _path(key).partition(".")[0] in heads[:-1]]:
            if _shape(base.get_parameter(_path(key))) != self.others[key].shape:  # it had other classes
                del self.others[key]
        self.whole_modules = [name for name in self.config.get("modules_to_save") or () if self._fills(name)]
        if self.config.get("trainable_token_indices") and base.get_output_embeddings() in map(modules.get, self.pairs):
            raise ValueError("it both adapts the output layer and trains tokens")

    def _fills(self, module: str) -> bool:
        return any(f".{module}." in f".{_path(key)}" for key in self.others)

    @torch.no_grad()
    def apply(self, trial: TrialSettings, device: torch.device) -> None:
        """Full tuning merges it. Its weights are not quantised, so that is exact too."""
        base, partitioned = self.base, trial.strategy.zero_stage == 3
        embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
        merged = map(base.get_submodule, self.pairs if trial.trains_base else ())
        whole = (part for name, part in base.named_modules() if name.endswith(tuple(self.whole_modules)))
        if head is not None and head.weight is embeddings.weight and {embeddings, head} & {*merged, *whole}:
            models.untie(base, head)
        for key, tensor in sorted(self.others.items(), key=lambda item: item[0].endswith(_ROWS)):
            path, place = _path(key), slice(None)
            if key.endswith(_ROWS):
                path, place = path.replace(_ROWS, ".weight"), self._rows_of(path.removesuffix(_ROWS))
            elif base.get_parameter(path) is embeddings.weight and len(tensor) > _shape(embeddings.weight)[0]:
                models.grow_embeddings(base, len(tensor), partitioned)
            with gathered([parameter := base.get_parameter(path)], partitioned):
                if not parameter.is_meta:  # FSDP sends such a rank its weights later
                    parameter[slice(len(tensor)) if place == slice(None) else place] = tensor.to(parameter)
        for path, (down, up, scale) in self.pairs.items():
            layer = base.get_submodule(path)
            if not trial.trains_base:
                own = layer.weight.device if trial.strategy.splits_layers else device
                low, high = (SimpleNamespace(weight=each.to(own)) for each in (down, up))
                layer.forward = functools.partial(layers.adapted, layer.forward, low, high, None, scale)
            elif not layer.weight.is_meta:
                with gathered([layer.weight], partitioned):
                    change = (up @ down * scale).to(layer.weight.device)
                    layer.weight.copy_(layer.weight.float() + (change.t() if isinstance(layer, Conv1D) else change))

    def _rows_of(self, layer: str) -> Any:
        given = self.config["trainable_token_indices"]
        if not isinstance(given, dict):
            return given
        return next((ids for name, ids in given.items() if layer.endswith(name)), next(iter(given.values())))

    def join(self, folder: Path) -> None:
        """Rewrites a trial's saved adapter to hold this one too. Its own ranks come first, unchanged."""
        config, tensors = read_config(folder), load_file(folder / ADAPTER_WEIGHTS)
        rank, scale = config["r"], _scale(config, "", config["r"])
        total = rank + max((len(down) for down, _, _ in self.pairs.values()), default=0)
        paths = sorted({*self.pairs, *(_path(key).removesuffix(_DOWN) for key in tensors if key.endswith(_DOWN))})
        for path in paths:
            inputs, outputs = _sizes(self.base.get_submodule(path))
            down, up, own = self.pairs.get(path, (torch.zeros(0, inputs), torch.zeros(outputs, 0), scale))
            for key, earlier in ((_PREFIX + path + _DOWN, down), (_PREFIX + path + _UP, (up * (own / scale)).t())):
                turned = (lambda each: each) if key.endswith(_DOWN) else torch.t
                new = turned(tensors[key]).float() if key in tensors else torch.zeros(rank, earlier.shape[1])
                tensors[key] = turned(
                    pad(torch.cat([new, earlier]), (0, 0, 0, total - rank - len(earlier)))
                ).contiguous()
        saved = set(map(_path, tensors))
        tensors |= {key: tensor for key, tensor in self.others.items() if _path(key) not in saved}
        config |= {"r": total, "lora_alpha": scale * total, "use_rslora": False}
        config |= {"target_modules": paths, "exclude_modules": None}
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def load_own_part(model: Any, folder: Path) -> None:
    """Of an adapter that `join` has written."""
    rank, tensors = model.peft_config["default"].r, load_file(folder / ADAPTER_WEIGHTS)
    for key, tensor in tensors.items():
        tensors[key] = tensor[:rank] if key.endswith(_DOWN) else tensor[:, :rank] if key.endswith(_UP) else tensor
    set_peft_model_state_dict(model, tensors)


def _sizes(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)
