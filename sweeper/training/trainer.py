"""TRL's and transformers' trainers, made to follow the batch schedule and the token-summed loss."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft.tuners.lora import LoraLayer
from transformers import PrinterCallback, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from sweeper.data.tokens import Split
from sweeper.spec.settings import Spec, Train
from sweeper.training import memory
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.batching.schedule import StepSchedule, deal
from sweeper.training.loss import token_losses
from sweeper.training.ranks import Ranks
from sweeper.training.sharding import strategy_arguments


@dataclass
class Feed:
    """What the steps are made of, and a count of what they have used."""

    schedule: StepSchedule
    split: Split
    collator: Collator
    ranks: Ranks
    micro_batch_size: int
    probe_at: int | None  # the step before which the longest micro-batch is tried
    ample_bytes: int  # a peak that is surely below this needs no trying
    raw_tokens: int = 0
    passes: int = 0
    probe_seconds: float = 0.0

    def batch(self, rows: np.ndarray) -> Batch:
        batch = self.collator([self.split[row] for row in rows])
        self.raw_tokens += batch.raw_tokens
        self.passes += 1
        return batch

    def longest(self) -> Batch:
        """It shares no tokens: the longest examples may begin alike where later ones do not."""
        rows = np.argsort(-self.split.lengths)[: self.micro_batch_size]
        return replace(self.collator, sharing=False)([self.split[row] for row in rows])

    def clearly_fits(self) -> bool:
        """Even if all memory so far were to grow with the square of a micro-batch's tokens. Every rank must ask."""
        growth = max(1.0, self.micro_batch_size * int(self.split.lengths.max()) * self.passes / self.raw_tokens)
        fits = memory.peak_bytes(self.ranks.device) * growth**2 < self.ample_bytes
        return bool(self.ranks.least(fits))


class _PlannedSteps:
    """Trainer sees one item for each optimiser step; the micro-batches inside a step are handled here.

    Its own accumulation needs every step to be the same size, and its sharding repeats examples to even out ranks.
    """

    feed: Feed
    accelerator: Any
    args: Any
    model: Any
    state: Any
    has_stepped = False

    def get_train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(range(self.feed.schedule.steps), collate_fn=lambda _: {})

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        feed, step = self.feed, self.state.global_step
        if not (self.has_stepped and model.training):  # it walks every module, which a fast GPU would wait for
            model.train()
            self.has_stepped = True
        if step == feed.probe_at and not feed.clearly_fits():
            # With weight 0 it adds nothing to the gradients, but needs all the memory that any later step will.
            began = time.monotonic()
            self.backward(model, feed.longest(), 0.0, last=False).item()
            feed.probe_seconds = time.monotonic() - began
        # Seeded by the step, so that dropout does not depend on evaluations or on where a trial was resumed.
        torch.manual_seed(int(np.random.SeedSequence([feed.schedule.seed, step, feed.ranks.rank]).generate_state(1)[0]))
        rows = feed.schedule.rows(step)
        weight = feed.ranks.size / int(feed.split.targets[rows].sum())  # the ranks' gradients are averaged
        parts = deal(rows, feed.split.lengths, feed.ranks.rank, feed.ranks.size, feed.micro_batch_size)
        losses = [self.backward(model, feed.batch(part), weight, last=part is parts[-1]) for part in parts]
        return torch.stack(losses).sum()

    def backward(self, model: Any, batch: Batch, weight: float, last: bool) -> torch.Tensor:
        self.accelerator.gradient_state._set_sync_gradients(last)  # DeepSpeed steps when it is set
        # Only DDP may skip the exchange: a sharded model that skipped it would hold whole gradients.
        skips = not last and isinstance(model, torch.nn.parallel.DistributedDataParallel)
        with model.no_sync() if skips else contextlib.nullcontext():
            loss = token_losses(model, self.model.get_output_embeddings(), batch).sum() * weight
            self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.args.deepspeed else {}))
        return loss.detach()

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """PEFT would serialise every quantised layer, only to leave it out."""
        if state_dict is None and getattr(self.model, "is_quantized", False):
            named = self.model.named_parameters(remove_duplicate=False)
            state_dict = {name: parameter.detach() for name, parameter in named if parameter.is_floating_point()}
        super()._save(output_dir, state_dict)  # type: ignore[misc]


class CausalTrainer(_PlannedSteps, SFTTrainer):
    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """SFTTrainer would write one with every checkpoint."""


class PlainTrainer(_PlannedSteps, Trainer):
    """For what SFTTrainer refuses: an encoder-decoder, or an adapter on the output layer."""


def build_arguments(spec: Spec, train: Train, schedule: StepSchedule, ranks: Ranks, folder: str, causal: bool) -> Any:
    dtype = spec.built_in()[0].dtype
    options = {
        "output_dir": folder,
        "seed": spec.seed,
        "use_cpu": ranks.device.type == "cpu",
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "max_steps": schedule.steps,
        "per_device_train_batch_size": 1,
        "learning_rate": train.learning_rate,
        "weight_decay": train.weight_decay,
        "optim": train.optimizer,
        "lr_scheduler_type": train.lr_scheduler,
        "warmup_steps": min(math.ceil(round(train.warmup_ratio * schedule.steps, 9)), schedule.steps - 1),
        "max_grad_norm": train.max_grad_norm,
        "ignore_data_skip": True,  # the step number alone says which examples come next
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "ddp_find_unused_parameters": False,
        **strategy_arguments(spec.resources),
    }
    # Checkpointing is switched on the model itself; SFTConfig would turn it on unasked.
    renamed = "activation_checkpointing" in TrainingArguments.__dataclass_fields__
    options["activation_checkpointing" if renamed else "gradient_checkpointing"] = False
    if causal:
        return SFTConfig(**options, dataset_kwargs={"skip_prepare_dataset": True})
    return TrainingArguments(**options)


def build_trainer(model: Any, base: Any, arguments: Any, tokenizer: Any, feed: Feed) -> Any:
    is_usual = isinstance(arguments, SFTConfig) and not isinstance(model.get_output_embeddings(), LoraLayer)
    kind = CausalTrainer if is_usual else PlainTrainer
    trainable = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
    forward = vars(base).get("forward")
    placeholder = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})  # the trainer insists on one
    trainer = kind(model=model, args=arguments, train_dataset=placeholder, processing_class=tokenizer)
    trainer.feed = feed
    trainer.remove_callback(PrinterCallback)
    for parameter, data in trainable:  # SFTTrainer rounds a quantised model's adapters to bf16
        if parameter.dtype != data.dtype:
            parameter.data = data.to(parameter.device)
    vars(base).pop("forward", None)  # SFTTrainer's wrapper serves its own loss, and would pile up in a reused model
    if forward is not None:
        base.forward = forward
    return trainer
