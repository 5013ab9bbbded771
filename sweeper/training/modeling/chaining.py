"""Goes on from an earlier adapter. It stays frozen beside the base model's layers, and is saved with the new one.

Two adapters side by side are one of a higher rank, exactly. Merging it into 4-bit weights would round it away.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from sweeper.spec.inputs.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_config
from sweeper.spec.objectives import REGRESSION
from sweeper.spec.trial import TrialSettings
from sweeper.training.kernels import layers
from sweeper.training.modeling import label_units, loading
from sweeper.training.modeling.partitions import gathered, whole_shape

_PREFIX = "base_model.model."
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"
_TOKEN_ROWS = ".trainable_tokens_delta"


@dataclass(frozen=True)
class LoraPair:
    """One layer's adapter. It adds `up @ down * scale` to the layer's weight."""

    down: torch.Tensor  # rank by inputs
    up: torch.Tensor  # outputs by rank
    scale: float


def _path(key: str) -> str:
    """Returns a saved tensor's name without PEFT's wrappers."""
    return re.sub(r"\.(token_adapter|base_layer|original_module|modules_to_save)\b", "", key.removeprefix(_PREFIX))


def _layer_path(key: str) -> str:
    if ".lora_" in key:
        return _path(key).removesuffix(_DOWN).removesuffix(_UP)
    return _path(key).rpartition(".")[0]


def _scale(config: dict[str, Any], alpha: float, rank: int) -> float:
    if config.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank


def _alpha(config: dict[str, Any], layer: str) -> float:
    for name, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({name})", layer):
            return float(alpha)
    return float(config["lora_alpha"])


def _sizes(layer: Any) -> tuple[int, int]:
    """Returns the numbers of a linear layer's inputs and outputs, and zeros for any other module."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)


class EarlierAdapter:
    def __init__(self, folder: Path, base: Any) -> None:
        """Reads the adapter. Raises ValueError if it is not one of this model."""
        self.folder = folder
        self.config = read_config(folder)
        self.base = base
        self.pairs: dict[str, LoraPair] = {}  # by the layer's path
        self.others: dict[str, torch.Tensor] = {}  # whole modules' weights and tokens' rows, by their saved names
        self._read(load_file(folder / ADAPTER_WEIGHTS))
        self._drop_head_for_other_classes()
        self.whole_modules = [name for name in self.config.get("modules_to_save") or () if self._has_weights_of(name)]
        adapted_layers = map(base.get_submodule, self.pairs)
        if self.config.get("trainable_token_indices") and base.get_output_embeddings() in adapted_layers:
            raise ValueError("it both adapts the output layer and trains tokens")

    def _read(self, tensors: dict[str, torch.Tensor]) -> None:
        modules = dict(self.base.named_modules())
        heads = (*getattr(self.base, "head_modules", ()), "lm_head")
        for key, tensor in tensors.items():
            layer = _layer_path(key)
            if "lora_embedding" in key:
                raise ValueError(f"it adapts the embedding {layer.rpartition('.')[0]}, which is no linear layer")
            if layer not in modules:
                if layer.partition(".")[0] in heads:  # a model for another objective has another head
                    continue
                raise ValueError(f"this model has no layer {layer}")
            if key.endswith(_DOWN):
                self._add_pair(layer, down=tensor, up=tensors[key.removesuffix(_DOWN) + _UP])
            elif not key.endswith(_UP):
                self.others[key] = tensor

    def _add_pair(self, layer: str, down: torch.Tensor, up: torch.Tensor) -> None:
        sizes = (down.shape[1], len(up))
        expected = _sizes(self.base.get_submodule(layer))
        if sizes != expected:
            raise ValueError(f"its {layer} has the sizes {sizes}, and the model's {expected}")
        scale = _scale(self.config, _alpha(self.config, layer), rank=len(down))
        self.pairs[layer] = LoraPair(down.float(), up.float(), scale)

    def _drop_head_for_other_classes(self) -> None:
        heads = getattr(self.base, "head_modules", ())
        for key, tensor in list(self.others.items()):
            path = _path(key)
            if path.partition(".")[0] in heads and whole_shape(self.base.get_parameter(path)) != tensor.shape:
                del self.others[key]

    def _has_weights_of(self, module: str) -> bool:
        return any(f".{module}." in f".{_path(key)}" for key in self.others)

    @torch.no_grad()
    def apply(self, trial: TrialSettings, device: torch.device) -> None:
        """Puts it on the base model. Full tuning merges it: those weights are not quantised, so that is exact too."""
        partitioned = trial.strategy.zero_stage == 3
        self._untie_if_one_side_changes(merges=trial.trains_base)
        for key in sorted(self.others, key=lambda key: key.endswith(_TOKEN_ROWS)):  # rows go on top of whole weights
            self._copy_into_base(key, partitioned)
        if trial.task is REGRESSION:
            label_units.standardise(self.base, self.folder, partitioned)
        for path, pair in self.pairs.items():
            layer = self.base.get_submodule(path)
            if trial.trains_base:
                _merge(pair, layer, partitioned)
            else:
                _run_beside(pair, layer, layer.weight.device if trial.strategy.splits_layers else device)

    def _untie_if_one_side_changes(self, merges: bool) -> None:
        embeddings = self.base.get_input_embeddings()
        output_layer = self.base.get_output_embeddings()
        if output_layer is None or output_layer.weight is not embeddings.weight:
            return
        changed = {module for name, module in self.base.named_modules() if name.endswith(tuple(self.whole_modules))}
        if merges:
            changed.update(map(self.base.get_submodule, self.pairs))
        if embeddings in changed or output_layer in changed:
            loading.untie(self.base, output_layer)

    def _copy_into_base(self, key: str, partitioned: bool) -> None:
        tensor = self.others[key]
        path = _path(key)
        if key.endswith(_TOKEN_ROWS):
            layer = path.removesuffix(_TOKEN_ROWS)
            path = f"{layer}.weight"
            rows = self._token_ids_of(layer)
        else:
            rows = slice(len(tensor))
            embeddings = self.base.get_input_embeddings().weight
            if self.base.get_parameter(path) is embeddings and len(tensor) > whole_shape(embeddings)[0]:
                loading.grow_embeddings(self.base, len(tensor), partitioned)
        parameter = self.base.get_parameter(path)
        with gathered([parameter], partitioned):
            if not parameter.is_meta:  # FSDP sends such a rank its weights later
                parameter[rows] = tensor.to(parameter)

    def _token_ids_of(self, layer: str) -> Any:
        token_ids = self.config["trainable_token_indices"]
        if not isinstance(token_ids, dict):
            return token_ids
        for name, ids in token_ids.items():
            if layer.endswith(name):
                return ids
        return next(iter(token_ids.values()))  # a tied layer goes by the other's

    def join(self, folder: Path) -> None:
        """Rewrites a trial's saved adapter to hold this one too. The new adapter's ranks come first, unchanged."""
        config = read_config(folder)
        tensors = load_file(folder / ADAPTER_WEIGHTS)
        new_rank = config["r"]
        scale = _scale(config, config["lora_alpha"], new_rank)
        total_rank = new_rank + max((len(pair.down) for pair in self.pairs.values()), default=0)
        paths = sorted({*self.pairs, *(_layer_path(key) for key in tensors if key.endswith(_DOWN))})
        for path in paths:
            inputs, outputs = _sizes(self.base.get_submodule(path))
            down = tensors.get(_PREFIX + path + _DOWN, torch.zeros(new_rank, inputs)).float()
            up = tensors.get(_PREFIX + path + _UP, torch.zeros(outputs, new_rank)).float()
            if earlier := self.pairs.get(path):
                down = torch.cat([down, earlier.down], dim=0)
                up = torch.cat([up, earlier.up * (earlier.scale / scale)], dim=1)
            unused_ranks = total_rank - len(down)
            tensors[_PREFIX + path + _DOWN] = pad(down, (0, 0, 0, unused_ranks)).contiguous()
            tensors[_PREFIX + path + _UP] = pad(up, (0, unused_ranks)).contiguous()
        saved_paths = set(map(_path, tensors))
        tensors |= {key: tensor for key, tensor in self.others.items() if _path(key) not in saved_paths}
        config |= {"r": total_rank, "lora_alpha": scale * total_rank, "use_rslora": False}
        config |= {"target_modules": paths, "exclude_modules": None}
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _run_beside(pair: LoraPair, layer: Any, device: torch.device) -> None:
    down = SimpleNamespace(weight=pair.down.to(device))
    up = SimpleNamespace(weight=pair.up.to(device))
    layer.forward = layers.FusedAdapter(layer.forward, down, up, None, pair.scale).forward


def _merge(pair: LoraPair, layer: Any, partitioned: bool) -> None:
    if layer.weight.is_meta:  # FSDP sends such a rank its weights later
        return
    with gathered([layer.weight], partitioned):
        change = (pair.up @ pair.down * pair.scale).to(layer.weight.device)
        if isinstance(layer, Conv1D):
            change = change.t()
        layer.weight.copy_(layer.weight.float() + change)


def load_new_part(model: Any, folder: Path) -> None:
    """Loads a trial's own ranks from an adapter that `join` has written."""
    rank = model.peft_config["default"].r
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    for key, tensor in tensors.items():
        if key.endswith(_DOWN):
            tensors[key] = tensor[:rank]
        elif key.endswith(_UP):
            tensors[key] = tensor[:, :rank]
    set_peft_model_state_dict(model, tensors)
