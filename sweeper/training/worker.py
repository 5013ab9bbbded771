"""What a rank keeps from one trial to the next: its process group, the data and the base model."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoTokenizer

from sweeper.data.prepared import Prepared
from sweeper.protocol.messages import Request
from sweeper.sizing import ladder
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat, memory
from sweeper.training.batching.collator import Collator
from sweeper.training.evaluation.evaluator import EvalData
from sweeper.training.evaluation.generation import AnswerDecoder
from sweeper.training.evaluation.reference import Reference
from sweeper.training.kernels import cpu, layers, logits
from sweeper.training.kernels.packing_check import keeps_packed_examples_apart
from sweeper.training.modeling import loading
from sweeper.training.modeling.chaining import EarlierAdapter
from sweeper.training.objectives import loss_class
from sweeper.training.ranks import Ranks
from sweeper.training.strategies import zero
from sweeper.training.strategies.engine import Engine


class Worker:
    """It is built from its first trial's request. The driver sends it only trials that share its model and data."""

    def __init__(self, request: Request, fail: Callable[[BaseException], None]) -> None:
        assert request.data_path and request.model_path
        self.spec = Spec.model_validate(request.spec)
        settings = TrialSettings.of(self.spec, request.params)
        self.ranks = _join_ranks(request, settings)
        _set_up_device(self.ranks.device, settings, fail)
        if settings.strategy.zero_stage:
            self.zero_config = zero.join(settings, self.ranks)  # kept, since transformers refers to it only weakly

        prepared = Prepared(Path(request.data_path))
        summary = prepared.read_summary()
        self.head = summary.head
        self.is_causal = not summary.encoder_decoder
        self.train_split = prepared.split("train")
        self.eval_data = EvalData.of(request, "eval", self.spec.most_answers)
        self.reference = Reference(prepared, settings, self.ranks)
        self.trained_tokens = summary.trained_tokens
        self.tokenizer = AutoTokenizer.from_pretrained(
            prepared.tokenizer, trust_remote_code=settings.model.trust_remote_code
        )
        self.vocabulary_size = len(self.tokenizer)
        self.decoder = AnswerDecoder.of(prepared, self.tokenizer)

        # The libraries stay for good. Sparing the collector from walking them saves a second a trial.
        gc.freeze()
        gc.enable()
        self.model_path = Path(request.model_path)
        self.base = loading.load_base(settings, self.model_path, self.trained_tokens, self.ranks, head=self.head)
        self._refuse_layers_in_host_memory()
        if not loss_class(settings.train).keeps_dropout:
            loading.turn_off_dropout(self.base)
        self.collator = self._make_collator()
        self.spare_bytes = self._spend_spare_memory(settings, request.short_of_memory)
        self.earlier_adapter: EarlierAdapter | None = None
        if settings.model.adapter:
            self.earlier_adapter = EarlierAdapter(prepared.adapter, self.base)
            self.earlier_adapter.apply(settings, self.ranks.device)
        self.base_layers = compat.BaseLayers(self.base)
        gc.collect()

        self.knows_shortcuts = settings.task.has_head  # a head has no logits to narrow, and is never packed
        self.sizes_that_fit: list[memory.TrialSize] = []

    def _refuse_layers_in_host_memory(self) -> None:
        places = getattr(self.base, "hf_device_map", {}).values()
        if self.ranks.device.type != "cpu" and {"cpu", "disk"}.intersection(places):
            raise MemoryError("the model's layers do not fit on the trial's GPUs")

    def _make_collator(self) -> Collator:
        collator = Collator(
            pad_id=self.tokenizer.pad_token_id,
            device=self.ranks.device,
            attention=compat.attention_of(self.base),
            hidden_size=self.base.get_input_embeddings().embedding_dim,
            rotary_border=loading.rotary_border(self.base),
        )
        if not self.is_causal:
            collator.decoder_start_id = self.base.generation_config.decoder_start_token_id
        return collator

    def _spend_spare_memory(self, settings: TrialSettings, is_short_of_memory: bool) -> int:
        """Trades memory for speed where there is some to spare, and returns how many bytes one such trade may take."""
        device = self.ranks.device
        on_gpu = device.type != "cpu"
        spare_bytes = ladder.spare_bytes(settings.resources, memory.device_bytes(device), on_gpu, is_short_of_memory)
        layers.unpack_once(self.base, settings.model, spare_bytes)
        if spare_bytes and not on_gpu:
            cpu.keep_freed_memory()
        return spare_bytes

    def find_shortcuts(self, engine: Engine) -> None:
        """Tries, once, whether the model allows narrowed logits and packing. A sharded model runs only in an engine."""
        if self.knows_shortcuts:
            return
        resources = self.spec.resources
        engine.wrapped.eval()
        partitioned = resources.parallelism.zero_stage == 3
        self.collator.logits = logits.probe(engine.wrapped, engine.model, self.collator, partitioned)
        if self.is_causal and resources.packing is not False:
            output_layer = engine.model.get_output_embeddings()
            can_pack = keeps_packed_examples_apart(
                engine.wrapped, output_layer, self.collator, self.tokenizer.vocab_size
            )
            if self.ranks.least(can_pack):
                self.collator.packing = resources.packing
        engine.reshard()
        self.knows_shortcuts = True

    def restore_base(self, had_activation_checkpointing: bool) -> None:
        """Takes the last trial's adapters off the base model, and frees them."""
        self.base_layers.restore(had_activation_checkpointing)
        gc.collect()


def _join_ranks(request: Request, settings: TrialSettings) -> Ranks:
    strategy = settings.strategy
    offloads = strategy.is_fsdp and settings.resources.offload != "none"
    return Ranks(request.device, request.world_size, sharded=strategy.is_sharded, offloads=offloads)


def _set_up_device(device: torch.device, settings: TrialSettings, fail: Callable[[BaseException], None]) -> None:
    if settings.resources.max_memory:
        memory.cap(device, settings.resources.max_memory, fail)
    if device.type == "cuda" and settings.model.dtype != "fp32":
        torch.set_float32_matmul_precision("high")  # tf32; fp32 studies keep their promised precision
    memory.reset_peak(device)
