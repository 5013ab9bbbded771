"""`fsdp`: PyTorch's FSDP2 shards the weights, the gradients and the optimiser's state."""

from pathlib import Path
from typing import Any

from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.modeling.loading import is_loaded_once
from sweeper.training.ranks import Ranks
from sweeper.training.strategies.engine import Engine


class FsdpEngine(Engine):
    def __init__(self, model: Any, settings: TrialSettings, steps: int, ranks: Ranks) -> None:
        self.layer_classes = compat.layer_classes(model)  # sharding renames them
        super().__init__(model, settings, steps, ranks)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")

    def _plugin(self, gathered: bool = False) -> FullyShardedDataParallelPlugin:
        return FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="TRANSFORMER_BASED_WRAP",
            transformer_cls_names_to_wrap=self.layer_classes or None,
            reshard_after_forward=True,
            cpu_offload=self.settings.resources.offload == "all",
            cpu_ram_efficient_loading=is_loaded_once(self.settings),
            state_dict_type="FULL_STATE_DICT" if gathered else "SHARDED_STATE_DICT",
        )

    def accelerator_options(self) -> dict[str, Any]:
        return {"fsdp_plugin": self._plugin()}

    def is_wrapped_as_asked(self) -> bool:
        return isinstance(self.wrapped, FSDPModule)

    def reshard(self) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def save_weights(self, folder: Path) -> None:
        if self.settings.trains_base:
            tensors = self.accelerator.get_state_dict(self.model)
        else:
            tensors = self._gather_adapter()
        if self.ranks.is_first:
            self.model.save_pretrained(folder, state_dict=tensors)

    def _gather_adapter(self) -> dict[str, Any]:
        """Leaves the frozen model sharded, but for its embeddings: PEFT saves them too, if they have grown."""
        embeddings = set()
        for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            if layer is not None:
                embeddings.update(layer.parameters())
        tensors = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad or parameter in embeddings:
                tensors[name] = parameter.detach().full_tensor().cpu()
        return tensors

    def save_model_and_optimizer(self, folder: Path) -> None:
        plugin = self._plugin()
        save_fsdp_model(plugin, self.accelerator, self.model, str(folder), adapter_only=True)
        save_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, str(folder))

    def load_model_and_optimizer(self, folder: Path, gathered: bool) -> None:
        plugin = self._plugin(gathered)
        load_fsdp_model(plugin, self.accelerator, self.model, str(folder), adapter_only=True)
        load_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, str(folder), adapter_only=True)
