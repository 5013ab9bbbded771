"""transformers' Trainer, made to follow the step schedule and the objective's loss."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, TrainingArguments

from sweeper.data.tokens.token_files import Split
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat, memory
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.batching.schedule import StepSchedule, deal
from sweeper.training.model import is_loaded_once
from sweeper.training.objectives import Loss
from sweeper.training.ranks import TIMEOUT, Ranks
from sweeper.training.sharding import strategy_arguments


@dataclass
class Feed:
    """What the steps are made of, and a count of what they have used."""

    schedule: StepSchedule
    split: Split
    collator: Collator
    loss: Loss
    ranks: Ranks
    micro_batch_size: int
    probe_at: int | None  # the step before which the longest micro-batch is tried
    ample_bytes: int  # a peak that is surely below this needs no trying
    raw_tokens: int = 0
    passes: int = 0
    probe_seconds: float = 0.0

    def batch(self, rows: np.ndarray) -> Batch:
        collator = replace(self.collator, packing=False) if self.loss.train.neftune_noise_alpha else self.collator
        batch = self.loss.batch(collator, self.split, rows, training=True)
        self.raw_tokens += batch.raw_tokens
        self.passes += 1
        return batch

    def longest(self) -> tuple[Batch, np.ndarray]:
        """It shares no tokens: the longest examples may begin alike where later ones do not."""
        packing = False if self.loss.train.neftune_noise_alpha else self.collator.packing
        rows = np.argsort(-self.split.lengths)[: self.micro_batch_size]
        return self.loss.batch(
            replace(self.collator, sharing=False, packing=packing), self.split, rows, training=True
        ), rows

    def clearly_fits(self) -> bool:
        """Even if all memory so far were to grow with the square of a micro-batch's tokens. Every rank must ask."""
        growth = max(1.0, self.micro_batch_size * int(self.split.sizes.max()) * self.passes / self.raw_tokens)
        fits = memory.peak_bytes(self.ranks.device) * growth**2 < self.ample_bytes
        return bool(self.ranks.least(fits))


class ScheduledTrainer(compat.Trainer):
    """Trainer sees one item for each optimiser step; the micro-batches inside a step are handled here.

    Its own accumulation needs every step to be the same size, and its sharding repeats examples to even out ranks.
    """

    def __init__(self, model: Any, arguments: TrainingArguments, tokenizer: Any, feed: Feed) -> None:
        steps = range(feed.schedule.steps)
        super().__init__(model=model, args=arguments, train_dataset=steps, processing_class=tokenizer)
        self.feed, self.has_stepped = feed, False
        self.remove_callback(PrinterCallback)

    def get_train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(self.train_dataset, collate_fn=lambda _: {})

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        feed, step = self.feed, self.state.global_step
        if not (self.has_stepped and model.training):  # it walks every module, which a fast GPU would wait for
            model.train()
            self.has_stepped = True
        if step == feed.probe_at and not feed.clearly_fits():
            # With weight 0 it adds nothing to the gradients, but needs all the memory that any later step will.
            began = time.monotonic()
            self.backward(model, *feed.longest(), None, last=False).item()
            feed.probe_seconds = time.monotonic() - began
        # Seeded by the step, so that dropout does not depend on evaluations or on where a trial was resumed.
        torch.manual_seed(int(np.random.SeedSequence([feed.schedule.seed, step, feed.ranks.rank]).generate_state(1)[0]))
        rows = feed.schedule.rows(step)
        layout = feed.ranks.rank, feed.ranks.size, feed.micro_batch_size
        parts = deal(rows, feed.split.lengths, *layout, feed.collator.rotary_border)
        losses = [self.backward(model, feed.batch(part), part, rows, last=part is parts[-1]) for part in parts]
        return torch.stack(losses).sum()

    def backward(self, model: Any, batch: Batch, rows: np.ndarray, step: np.ndarray | None, last: bool) -> torch.Tensor:
        """`rows` are a part of the `step`, or only a trial of the memory."""
        feed = self.feed
        self.sync_gradients(last)
        # Only DDP may skip the exchange: a sharded model that skipped it would hold whole gradients.
        skips = not last and isinstance(model, torch.nn.parallel.DistributedDataParallel)
        with model.no_sync() if skips else contextlib.nullcontext():
            outputs = feed.loss.outputs(model, self.model, batch)
            share = 0 * outputs.sum() if step is None else feed.loss.share(outputs, feed.split, rows, step)
            loss = share.float() * feed.ranks.size  # the ranks' gradients are averaged
            self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.args.deepspeed else {}))
        return loss.detach()


def build_arguments(settings: TrialSettings, steps: int, ranks: Ranks, folder: str) -> TrainingArguments:
    train = settings.train
    arguments = TrainingArguments(
        output_dir=folder,
        seed=settings.seed,
        use_cpu=ranks.device.type == "cpu",
        bf16=settings.model.dtype == "bf16",
        fp16=settings.model.dtype == "fp16",
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=train.learning_rate,
        weight_decay=train.weight_decay,
        optim=train.optimizer,
        lr_scheduler_type=train.lr_scheduler,
        warmup_steps=min(math.ceil(round(train.warmup_ratio * steps, 9)), steps - 1),
        max_grad_norm=train.max_grad_norm,
        neftune_noise_alpha=train.neftune_noise_alpha or None,
        ignore_data_skip=True,  # the step number alone says which examples come next
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        ddp_timeout=TIMEOUT.seconds,
        **strategy_arguments(settings.strategy, settings.resources.offload, is_loaded_once(settings)),
    )
    compat.forbid_data_parallel(arguments)
    return arguments
