"""A rank's long-lived state: the process group, the data and the base model, shared by the trials it serves."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, TrainerCallback

from sweeper.client.channel import Channel
from sweeper.data.prepare import Prepared
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Alive, Finished, Request
from sweeper.spec.settings import Spec
from sweeper.training import memory, model, sharding
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import StepSchedule
from sweeper.training.evaluation import Answers, Evaluator
from sweeper.training.ranks import Ranks
from sweeper.training.saving import TrialState, check_checkpoint
from sweeper.training.speed import cpu, layers
from sweeper.training.speed.packing_check import keeps_packed_examples_apart
from sweeper.training.speed.profiling import Profiling
from sweeper.training.trainer import Feed, build_arguments, build_trainer
from sweeper.training.trial import TrialCallback


class TrialRunner:
    def __init__(self, request: Request, fail: Callable[[BaseException], None]) -> None:
        assert request.data_path and request.model_path
        self.spec = Spec.model_validate(request.spec)
        self.settings = self.spec.built_in()[0]
        self.ranks = Ranks(request.device, request.world_size, sharded=self.spec.resources.strategy != "ddp")
        if self.spec.resources.strategy.startswith("zero"):
            sharding.join_deepspeed(self.ranks.backend)
        if self.spec.resources.max_memory:
            memory.cap(self.ranks.device, self.spec.resources.max_memory, fail)
        if self.ranks.device.type == "cuda" and self.settings.dtype != "fp32":
            torch.set_float32_matmul_precision("high")  # tf32; fp32 studies keep their promised precision
        prepared = Prepared(Path(request.data_path))
        self.causal = not prepared.summary()["encoder_decoder"]
        self.train_split, self.eval_split = prepared.split("train"), prepared.split("eval")
        self.tokenizer = AutoTokenizer.from_pretrained(
            prepared.tokenizer, trust_remote_code=self.settings.trust_remote_code
        )
        self.token_rows = prepared.trained_tokens(self.tokenizer, self.settings.added_tokens)
        self.answers = Answers.of(prepared, self.tokenizer)
        self.model_path = Path(request.model_path)
        self.base: Any = None
        self.proven: list[tuple[int, int]] = []  # micro-batch sizes and adapter sizes that are known to fit

    def run(self, request: Request, folder: AttemptFolder) -> None:
        channel = Channel(folder, speaks=self.ranks.rank == 0)
        ending = self.train(request, channel)
        self.ranks.barrier()
        channel.send(ending)
        if request.stay:
            self.original.restore(request.activation_checkpointing)
            gc.collect()

    def load(self, short_of_memory: bool) -> None:
        # The libraries stay for good; sparing the collector from walking them saves a second a trial.
        gc.freeze()
        gc.enable()
        self.base = model.load_base(self.spec, self.model_path, self.token_rows, self.ranks.device)
        self.original = model.Original(self.base)
        start = None if self.causal else self.base.generation_config.decoder_start_token_id
        self.collator = Collator(
            self.tokenizer.pad_token_id,
            self.ranks.device,
            start,
            attention=self.base.config._attn_implementation,
            hidden_size=self.base.get_input_embeddings().embedding_dim,
        )
        resources, on_cpu = self.spec.resources, self.ranks.device.type == "cpu"
        self.spare_bytes = resources.spare_bytes(memory.device_bytes(self.ranks.device), not on_cpu, short_of_memory)
        layers.unpack_once(self.base, self.spare_bytes)
        if on_cpu and self.spare_bytes:
            cpu.keep_freed_memory()
        self.may_pack = self.causal and resources.packing is not False

    def settle_packing(self, trainer: Any) -> None:
        """Once for each worker, and only when the model is wrapped: a sharded one cannot run before."""
        if self.may_pack:
            wrapped, head = trainer.model_wrapped, trainer.model.get_output_embeddings()
            wrapped.eval()
            apart = keeps_packed_examples_apart(wrapped, head, self.collator, self.tokenizer.vocab_size)
            sharding.reshard(trainer.model)
            self.may_pack = False
            if self.ranks.least(apart):
                self.collator.packing = self.spec.resources.packing

    def train(self, request: Request, channel: Channel) -> Finished:
        spec, train, trial = self.spec, self.spec.train_with(request.params), channel.folder.trial
        if request.seed is not None:
            spec = spec.model_copy(update={"seed": request.seed})
        schedule = StepSchedule(len(self.train_split), train.batch_size, train.epochs, spec.seed)
        checkpoint = trial.path / request.checkpoint if request.checkpoint else None
        if checkpoint:
            if self.ranks.rank == 0:
                check_checkpoint(checkpoint, trial.path)
            self.ranks.barrier()
        memory.reset_peak(self.ranks.device)
        # Before the model: ZeRO-3 partitions it while it loads, if the arguments exist by then.
        arguments = build_arguments(spec, train, schedule, self.ranks, str(channel.folder.scratch), self.causal)
        if self.base is None:
            self.load(request.short_of_memory)
        tuned = self.base
        if train.method == "lora":
            commit = None if self.settings.name.startswith("/") else self.model_path.name
            tuned = model.add_adapters(self.base, spec, train, self.token_rows, commit)
            if spec.resources.strategy == "ddp":
                layers.fuse_adapters(tuned)
        if request.activation_checkpointing:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})  # the re-entrant kind crashes under DDP
        trial_state = TrialState.load(checkpoint) if checkpoint else TrialState()
        ample = 0 if request.measure_peak else 5 * self.spare_bytes  # half of a GPU
        feed = Feed(schedule, self.train_split, self.collator, self.ranks, request.micro_batch_size, None, ample)
        trainer = build_trainer(tuned, self.base, arguments, self.tokenizer, feed)
        sizes = self.eval_sizes(request)
        evaluator = Evaluator(self.eval_split, self.collator, self.ranks, *sizes, self.answers, _pulse(channel))
        callback = TrialCallback(self.spec, request, channel, trainer, evaluator, trial_state)
        size = (request.micro_batch_size, callback.trainable)
        if spec.resources.micro_batch_size == "auto" and not any(size[0] <= a and size[1] <= b for a, b in self.proven):
            feed.probe_at = trial_state.step + 1  # not the first step: the optimiser's state exists only after it
        trainer.add_callback(_AtStart(lambda: self.settle_packing(trainer)))
        trainer.add_callback(callback)
        if spec.resources.profiler:
            trainer.add_callback(Profiling(str(trial.trace(self.ranks.rank)), schedule.steps - trial_state.step))
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if feed.probe_at is not None and trial_state.step > feed.probe_at and not request.activation_checkpointing:
            self.proven.append(size)
        assert callback.ending is not None
        return callback.ending

    def eval_sizes(self, request: Request) -> tuple[int, int]:
        """How many examples to score at once, and how many to generate from."""
        # An int8 layer's outliers depend on the whole batch, so only examples alone have a score of their own.
        if self.settings.quantization == "int8":
            return 1, 1
        size = request.micro_batch_size
        if self.spec.resources.micro_batch_size != "auto":
            return size, size
        # With no gradients, little but the logits takes memory, and more at once is faster.
        example_bytes = int(self.eval_split.lengths.max()) * max(len(self.tokenizer), 32_000) * 24
        return max(size, self.ranks.least(self.spare_bytes // example_bytes)), size

    def close(self) -> None:
        self.ranks.close()


class _AtStart(TrainerCallback):
    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.work()


def _pulse(channel: Channel) -> Callable[[], None]:
    """Tells the driver, at most once a second, that work goes on."""
    last = time.monotonic()

    def pulse() -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            channel.send(Alive())

    return pulse
