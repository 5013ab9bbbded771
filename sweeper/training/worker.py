"""What a rank keeps from one trial to the next: its process group, the data and the base model."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer

from sweeper.data.prepared import Prepared
from sweeper.metrics.decoding import AnswerDecoder
from sweeper.protocol.messages import Request
from sweeper.sizing import ladder
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat, memory
from sweeper.training.batching.collator import Collator
from sweeper.training.compiling.layers import CompiledLayers
from sweeper.training.evaluation.evaluator import EvalData
from sweeper.training.evaluation.reference import Reference
from sweeper.training.generation import Abilities
from sweeper.training.kernels import cpu, logits
from sweeper.training.kernels.four_bit import FourBitLayers
from sweeper.training.kernels.packing_check import keeps_packed_examples_apart
from sweeper.training.kernels.varlen_check import varlen_works
from sweeper.training.modeling import loading
from sweeper.training.modeling.chaining import EarlierAdapter
from sweeper.training.objectives import loss_class
from sweeper.training.ranks import Ranks
from sweeper.training.strategies import zero
from sweeper.training.strategies.engine import Engine

_UNPACKED_SHARE = 0.8  # the most of a GPU's free memory that dequantised weights may take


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
        self.decoder = AnswerDecoder(self.tokenizer, prepared.stop_tokens(self.tokenizer), prepared.answer_lead())

        # The libraries stay for good. Sparing the collector from walking them saves a second a trial.
        gc.freeze()
        gc.enable()
        self.model_path = Path(request.model_path)
        self.base = loading.load_base(settings, self.model_path, self.trained_tokens, self.ranks, head=self.head)
        self._refuse_layers_in_host_memory()
        if not loss_class(settings.train).keeps_dropout:
            loading.turn_off_dropout(self.base)
        self.collator = self._make_collator()
        self.spare_bytes = self._find_spare_bytes(request)
        self.four_bit = FourBitLayers(self.base) if settings.strategy.is_whole else None
        self.compiled_layers = CompiledLayers(self.base)
        self.earlier_adapter: EarlierAdapter | None = None
        if settings.model.adapter:
            self.earlier_adapter = EarlierAdapter(prepared.adapter, self.base)
            self.earlier_adapter.apply(settings, self.ranks.device)
        self.base_layers = compat.BaseLayers(self.base)
        gc.collect()

        self.knows_shortcuts = settings.task.has_head  # a head has no logits to narrow, and is never packed
        self.generation_abilities = Abilities()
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

    def _find_spare_bytes(self, request: Request) -> int:
        """Returns how much memory one trade of it for speed may take, where no estimate says more."""
        device = self.ranks.device
        if request.short_of_memory:
            return 0
        own_bytes = memory.device_bytes(device) // request.planned_trials
        spare_bytes = ladder.spare_bytes(self.spec.resources, own_bytes, on_gpu=device.type != "cpu")
        if spare_bytes and device.type == "cpu":
            cpu.keep_freed_memory()
        return spare_bytes

    @property
    def is_unpacked(self) -> bool:
        return self.four_bit is not None and self.four_bit.is_unpacked

    def keep_unpacked(self, is_allowed: bool) -> None:
        """Dequantises the 4-bit weights for this trial and the next ones, if that is allowed and there is room."""
        if self.four_bit is None:
            return
        if not is_allowed:
            self.four_bit.drop_unpacked()
        elif not self.is_unpacked and self._has_room_to_unpack(self.four_bit.parameters):
            self.four_bit.unpack()
            self.sizes_that_fit.clear()

    def _has_room_to_unpack(self, parameters: int) -> bool:
        device = self.ranks.device
        needed = ladder.unpacked_bytes(self.spec.built_in()[0], parameters)
        if device.type == "cpu":
            return needed <= self.spare_bytes
        return needed <= _UNPACKED_SHARE * self.spec.resources.capped(memory.free_bytes(device))

    def find_shortcuts(self, engine: Engine) -> None:
        """Tries, once, whether the model allows narrowed logits and packing. A sharded model runs only in an engine."""
        if self.knows_shortcuts:
            return
        resources = self.spec.resources
        engine.wrapped.eval()
        partitioned = resources.parallelism.zero_stage == 3
        self.collator.logits = logits.probe(engine.wrapped, engine.model, self.collator, partitioned)
        if self.is_causal and resources.packing is not False:
            self._choose_packing(engine)
        engine.reshard()
        self.knows_shortcuts = True

    def _choose_packing(self, engine: Engine) -> None:
        """Packs through the variable-length kernel if that works, and else without it if that does."""
        config = self.base.config.get_text_config()
        dtype = loading.DTYPES[engine.settings.model.dtype]
        has_kernel = self.collator.attention == "sdpa" and varlen_works(config, dtype, self.ranks.device)
        if self.ranks.least(has_kernel) and self._can_pack(engine, varlen=True):
            self.collator.varlen = True
        if self.collator.varlen or self._can_pack(engine, varlen=False):
            self.collator.packing = self.spec.resources.packing

    def _can_pack(self, engine: Engine, varlen: bool) -> bool:
        collator = replace(self.collator, varlen=varlen)
        output_layer = engine.model.get_output_embeddings()
        is_apart = keeps_packed_examples_apart(engine.wrapped, output_layer, collator, self.tokenizer.vocab_size)
        return bool(self.ranks.least(is_apart))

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
