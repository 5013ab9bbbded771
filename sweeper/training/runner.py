"""A rank's long-lived state: the process group, the data and the base model, shared by the trials it serves."""

import contextlib
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from sweeper.client.channel import Channel
from sweeper.data.prepared import Prepared
from sweeper.data.questions import most_new_tokens
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Finished, Request
from sweeper.sizing import ladder
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import adapters, compat, memory, model, sharding
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import StepSchedule
from sweeper.training.chaining import EarlierAdapter
from sweeper.training.evaluation.evaluator import EvalData, Evaluator
from sweeper.training.evaluation.generation import Generator, Wording, batch_size_for
from sweeper.training.evaluation.reference import Reference
from sweeper.training.failures import DamagedCheckpoint
from sweeper.training.kernels import cpu, layers, logits
from sweeper.training.kernels.packing_check import keeps_packed_examples_apart
from sweeper.training.kernels.profiling import Profiling
from sweeper.training.objectives import Loss, loss_of
from sweeper.training.ranks import Ranks
from sweeper.training.saving import Snapshot, TrialState, check_checkpoint
from sweeper.training.trainer import Feed, ScheduledTrainer, build_arguments
from sweeper.training.trial import Ended, TrialCallback


class TrialRunner:
    def __init__(self, request: Request, fail: Callable[[BaseException], None]) -> None:
        assert request.data_path and request.model_path
        self.spec = Spec.model_validate(request.spec)
        self.model, strategy = self.spec.built_in()[0], self.spec.resources.parallelism
        offloads = strategy.is_fsdp and self.spec.resources.offload != "none"
        self.ranks = Ranks(request.device, request.world_size, strategy.is_sharded, offloads)
        if strategy.zero_stage:
            sharding.join_deepspeed(self.ranks.backend)
        if self.spec.resources.max_memory:
            memory.cap(self.ranks.device, self.spec.resources.max_memory, fail)
        if self.ranks.device.type == "cuda" and self.model.dtype != "fp32":
            torch.set_float32_matmul_precision("high")  # tf32; fp32 studies keep their promised precision
        prepared = Prepared(Path(request.data_path))
        self.causal, self.head = not prepared.summary()["encoder_decoder"], prepared.summary().get("head", {})
        self.adapter = prepared.adapter if self.model.adapter else None
        self.reference = Reference(prepared, TrialSettings.of(self.spec, {}), self.ranks)
        self.train_split = prepared.split("train")
        self.eval_data = EvalData.of(request, "eval", self.spec.most_answers)
        self.tokenizer = AutoTokenizer.from_pretrained(
            prepared.tokenizer, trust_remote_code=self.model.trust_remote_code
        )
        self.token_rows = prepared.trained_tokens()
        self.wording = Wording(prepared, self.tokenizer)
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

    def load(self, settings: TrialSettings, is_short: bool) -> None:
        # The libraries stay for good; sparing the collector from walking them saves a second a trial.
        gc.freeze()
        gc.enable()
        self.base = model.load_base(settings, self.model_path, self.token_rows, self.ranks, head=self.head)
        if {"cpu", "disk"} & {*getattr(self.base, "hf_device_map", {}).values()} and self.ranks.device.type != "cpu":
            raise MemoryError("the model's layers do not fit on the trial's GPUs")
        if not loss_of(settings.train).keeps_dropout:
            model.turn_off_dropout(self.base)
        start = None if self.causal else self.base.generation_config.decoder_start_token_id
        self.collator = Collator(
            self.tokenizer.pad_token_id,
            self.ranks.device,
            start,
            attention=compat.attention_of(self.base),
            hidden_size=self.base.get_input_embeddings().embedding_dim,
            rotary_border=model.rotary_border(self.base),
        )
        resources, device = settings.resources, self.ranks.device
        self.spare_bytes = ladder.spare_bytes(resources, memory.device_bytes(device), device.type != "cpu", is_short)
        layers.unpack_once(self.base, settings.model, self.spare_bytes)
        self.earlier = EarlierAdapter(self.adapter, self.base) if self.adapter else None
        if self.earlier:
            self.earlier.apply(settings, device)
        self.original = compat.BaseLayers(self.base)
        if device.type == "cpu" and self.spare_bytes:
            cpu.keep_freed_memory()
        self.is_probed = settings.task.has_head  # it has no logits to narrow, and is never packed

    def probe(self, trainer: Any) -> None:
        """Tries which shortcuts the model allows: once for each worker, and only when a sharded one can run."""
        if self.is_probed:
            return
        wrapped, head, resources = trainer.model_wrapped, trainer.model.get_output_embeddings(), self.spec.resources
        wrapped.eval()
        self.collator.logits = logits.probe(
            wrapped, trainer.model, self.collator, resources.parallelism.zero_stage == 3
        )
        if self.causal and resources.packing is not False:
            apart = keeps_packed_examples_apart(wrapped, head, self.collator, self.tokenizer.vocab_size)
            self.collator.packing = resources.packing if self.ranks.least(apart) else False
        sharding.reshard(trainer.model)
        self.is_probed = True

    def train(self, request: Request, channel: Channel) -> Finished:
        settings, trial = (
            TrialSettings.of(Spec.model_validate(request.spec), request.params, request.seed),
            channel.folder.trial,
        )
        train = settings.train
        schedule = StepSchedule(len(self.train_split), train.batch_size, train.epochs, settings.seed, train.max_steps)
        checkpoint = trial.path / request.checkpoint if request.checkpoint else None
        best = (request.saved or {}).get("weights")
        if checkpoint:
            if self.ranks.rank == 0:
                check_checkpoint(checkpoint, trial.path, best)
            self.ranks.barrier()
        memory.reset_peak(self.ranks.device)
        # Before the model: ZeRO-3 partitions it while it loads, if the arguments exist by then.
        arguments = build_arguments(settings, schedule.steps, self.ranks, str(channel.folder.scratch))
        if self.base is None:
            self.load(settings, request.short_of_memory)
        state = TrialState.load(checkpoint) if checkpoint else TrialState()
        if state.frozen_modules is None:
            state.frozen_modules = adapters.frozen_modules(self.base, settings)
        state.best_weights = best or state.best_weights
        commit = None if self.model.name.startswith("/") else self.model_path.name
        whole = self.earlier.whole_modules if self.earlier else []
        tuned = adapters.make_trainable(self.base, settings, self.token_rows, commit, state.frozen_modules, whole)
        loss = loss_of(settings.train, self.head, self.reference.values)
        measure_untuned = self.untuned_measure(settings, schedule, loss, tuned if checkpoint else None)
        if settings.strategy.is_whole:
            layers.fuse_adapters(tuned)
        if request.activation_checkpointing:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})  # the re-entrant kind crashes under DDP
        ample = 0 if request.measure_peak else 5 * self.spare_bytes  # half of a GPU
        feed = Feed(schedule, self.train_split, self.collator, loss, self.ranks, request.micro_batch_size, None, ample)
        trainer = ScheduledTrainer(tuned, arguments, self.tokenizer, feed)
        pace = functools.partial(self.scored_at_once, request), trainer.accelerator.autocast
        evaluator = Evaluator(
            settings, request, channel.folder, self.eval_data, self.generator(request, channel), loss, *pace
        )
        callback = TrialCallback(request, channel, trainer, evaluator, state, self.probe, measure_untuned, self.earlier)
        size = (request.micro_batch_size, callback.trainable)
        is_proven = any(size[0] <= examples and size[1] <= trainable for examples, trainable in self.proven)
        if settings.resources.micro_batch_size == "auto" and not is_proven:
            feed.probe_at = state.step + 1  # not the first step: the optimiser's state exists only after it
        trainer.add_callback(callback)
        if settings.resources.profiler:
            trainer.add_callback(Profiling(str(trial.trace(self.ranks.rank)), schedule.steps - state.step))
        with contextlib.suppress(Ended):
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if feed.probe_at is not None and state.step > feed.probe_at and not request.activation_checkpointing:
            self.proven.append(size)
        assert callback.ending is not None
        return callback.ending

    def untuned_measure(self, settings: TrialSettings, schedule: StepSchedule, loss: Loss, resumed: Any) -> Any:
        """What completes the reference, once the model can run. `resumed` is about to load a checkpoint."""
        asked = [(self.eval_data.split, np.arange(len(self.eval_data.split)))] * settings.task.needs_reference
        if loss.trains_on_reference:
            steps = range(min(schedule.steps, schedule.steps_per_epoch))
            asked.append((self.train_split, np.concatenate([schedule.rows(step) for step in steps])))
        asked = [each for each in asked if self.reference.missing(*each)]
        if asked and resumed and settings.strategy.is_sharded:
            raise DamagedCheckpoint("the untuned model's log-probabilities are gone from its tokens")
        fresh = Snapshot(resumed if asked else None)

        def measure(evaluator: Evaluator, trainer: Any, goes_on: Callable[[], bool]) -> bool:
            if not asked:
                return True
            trainer.model_wrapped.eval()
            outputs = functools.partial(evaluator.outputs, trainer.model, trainer.model_wrapped)
            with fresh.in_place():
                is_done = all(
                    self.reference.fill(*each, functools.partial(outputs, each[0]), goes_on) for each in asked
                )
            fresh.parameters, fresh.values = [], []
            sharding.reshard(trainer.model)
            return is_done

        return measure

    def at_once(self, request: Request, fitting: int) -> int:
        """Without gradients more examples fit than in training, and more at once is faster."""
        # An int8 layer's outliers depend on the whole batch, so only examples alone have a score of their own.
        if self.model.quantization == "int8":
            return 1
        is_auto = self.spec.resources.micro_batch_size == "auto"
        return max(request.micro_batch_size, self.ranks.least(fitting) * is_auto)

    def scored_at_once(self, request: Request, split: Split) -> int:
        width = 8 * self.collator.hidden_size if self.head else max(len(self.tokenizer), 32_000)
        logit_bytes = int(split.sizes.max()) * width * 24
        return self.at_once(request, self.spare_bytes // logit_bytes)

    def generator(self, request: Request, channel: Channel) -> Generator:
        split = self.eval_data.split
        most = most_new_tokens(self.spec.sweep.generation.max_new_tokens, split, self.eval_data.questions)
        longest = max((split[question.row].prompt_length for question in self.eval_data.questions), default=0)
        size = self.at_once(
            request, batch_size_for(self.base, self.collator.hidden_size, longest + most, self.spare_bytes)
        )
        in_step = self.spec.resources.parallelism.shards_weights and self.ranks.size > 1
        return Generator(self.collator, self.ranks, self.wording, most, size, in_step, channel.pulse)
