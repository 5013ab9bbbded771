"""Work on saved weights: scoring them on a split, on one rank or several, and merging them into their base model."""

import functools
import gc
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from peft import PeftModel
from transformers import AutoTokenizer

from sweeper.client.channel import Channel
from sweeper.data.prepared import Prepared
from sweeper.metrics.decoding import AnswerDecoder
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import PAIR_LOSSES, Evaluation, Finished, Progress, Request
from sweeper.spec.objectives import REGRESSION
from sweeper.spec.settings import Spec
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.trial import TrialSettings
from sweeper.training.batching.collator import Collator
from sweeper.training.evaluation.evaluator import EvalData, Evaluator
from sweeper.training.evaluation.reference import Reference
from sweeper.training.generation import Generator
from sweeper.training.kernels import logits
from sweeper.training.modeling import label_units
from sweeper.training.modeling.chaining import EarlierAdapter
from sweeper.training.modeling.loading import load_base, rotary_border
from sweeper.training.objectives import loss_class
from sweeper.training.objectives.preference import CHOSEN, REJECTED
from sweeper.training.policy import probe
from sweeper.training.ranks import Ranks
from sweeper.training.tools import merge

BATCH_SIZE = 16  # for generating, and for a head's scores
_PROGRESS_SECONDS = 1.0


def run(request: Request, folder: AttemptFolder) -> None:
    gc.enable()
    tool = ScoringTool(request, folder)
    tool.complete_reference()
    gc.collect()
    model = tool.load_model()
    tool.channel.send(tool.probe(model) if tool.task.probes else tool.evaluate(model))
    tool.channel.send(Finished("complete"))
    tool.ranks.barrier()


class ScoringTool:
    def __init__(self, request: Request, folder: AttemptFolder) -> None:
        assert request.tool and request.data_path and request.model_path
        self.request = request
        self.folder = folder
        spec = Spec.model_validate(request.spec)
        if dtype := request.tool.dtype:  # the untuned model is then measured in that type too
            spec = spec.with_settings({"model.dtype": dtype})
        self.spec = spec
        self.settings = TrialSettings.of(spec, {})
        self.task = request.tool
        self.weights = request.tool.weights  # None for the untuned model
        self.merge_into = request.tool.into
        self.quantization = request.tool.quantization or self.settings.model.quantization
        self.base_path = Path(request.model_path)
        self.ranks = Ranks(request.device, request.world_size)
        self.channel = Channel(folder, speaks=self.ranks.is_first)
        self.reported_at = time.monotonic()
        self.prepared = Prepared(Path(request.data_path))
        self.head = self.prepared.read_summary().head
        self.tokenizer = AutoTokenizer.from_pretrained(
            self.prepared.tokenizer, trust_remote_code=self.settings.model.trust_remote_code
        )
        self.data = EvalData.of(request, request.tool.split, spec.most_answers)
        self.reference = Reference(self.prepared, self.settings, self.ranks)

    def complete_reference(self) -> None:
        """Computes what a preference's scores need of the untuned model, while that is alone in memory."""
        split = self.data.split
        rows = np.arange(len(split))
        if self.settings.task.needs_reference and self.reference.missing(split, rows):
            untuned = self._load_untuned()
            compute = functools.partial(self._evaluator(untuned, batch_size=1).outputs, untuned, untuned, split)
            self.reference.fill(split, rows, compute, goes_on=lambda: True)

    def load_model(self) -> Any:
        """Returns the model to score."""
        if self.merge_into:
            self._merge(Path(self.merge_into))
            gc.collect()
            return self._load(Path(self.merge_into), quantization="none")  # what is scored is what was written
        if self.weights is None:
            return self._load_untuned()
        if self.task.is_merged:
            return self._load(Path(self.weights), quantization="none")
        if self.settings.trains_base:
            return self._load(Path(self.weights))
        base = self._load(self.base_path, quantization=self.quantization)
        model = PeftModel.from_pretrained(base, self.weights, torch_device="cpu")  # "cuda" is GPU 0 on every rank
        if self.settings.task is REGRESSION:
            label_units.standardise(base, Path(self.weights))
        return model

    def evaluate(self, model: Any) -> Evaluation:
        # An int8 layer's outliers depend on the whole batch.
        is_int8 = self.quantization == "int8" and not (self.merge_into or self.task.is_merged)
        evaluator = self._evaluator(model, batch_size=1 if is_int8 else BATCH_SIZE)
        metrics, examples = evaluator.evaluate(model, model, untuned=self.weights is None)
        if self.weights is None and self.settings.task.needs_reference:
            pair_losses = self.reference.values[self.data.split.name][:, [CHOSEN, REJECTED]]
            examples = replace(examples, counts=examples.counts | {PAIR_LOSSES: pair_losses.tolist()})
        details = examples.details()
        if self.task.with_answers and evaluator.answers_are_only_samples:
            details |= evaluator.answers(model).details()
        elif self.merge_into and evaluator.answers_are_only_samples:
            details |= evaluator.samples(model).details()
        return Evaluation(1.0, metrics, example_losses=examples.losses, details=details)

    def probe(self, model: Any) -> Evaluation:
        evaluator = self._evaluator(model, batch_size=BATCH_SIZE)
        found = probe.run(model, self.spec, self.prepared.split("train"), evaluator)
        return Evaluation(0.0, metrics={}, details=found.details())

    def _load(self, path: Path, on_host: bool = False, **model_settings: Any) -> Any:
        settings = self.settings.for_inference(**model_settings)
        if self.ranks.size > 1:  # each has a whole copy on its own device
            settings = replace(settings, strategy=STRATEGIES["ddp"])
        return load_base(settings, path, self.prepared.trained_tokens(), self.ranks, on_host, self.head)

    def _load_untuned(self) -> Any:
        untuned = self._load(self.base_path)
        if self.settings.model.adapter:
            EarlierAdapter(self.prepared.adapter, untuned).apply(self.settings.for_inference(), self.ranks.device)
        return untuned

    def _merge(self, folder: Path) -> None:
        assert self.weights is not None
        base = self._load(self.base_path, on_host=True, quantization=self.quantization, attention="eager")
        merged = merge.merged(merge.dequantised(base), self.weights)
        merge.save(merged, folder, self.base_path, self.settings.task.has_head)

    def _evaluator(self, model: Any, batch_size: int) -> Evaluator:
        model.eval()
        collator = Collator(self.tokenizer.pad_token_id, self.ranks.device, rotary_border=rotary_border(model))
        if model.config.is_encoder_decoder:
            collator.decoder_start_id = model.generation_config.decoder_start_token_id
        collator.logits = logits.probe(model, model, collator)
        decoder = AnswerDecoder(self.tokenizer, self.prepared.stop_tokens(self.tokenizer), self.prepared.answer_lead())
        max_new_tokens = self.data.max_new_tokens(self.settings)
        generator = Generator(
            collator,
            self.ranks,
            decoder,
            max_new_tokens,
            batch_size=lambda: batch_size,
            pulse=lambda: self._report_progress(evaluator),
        )
        train = self.settings.train
        loss_batch_size = batch_size if self.head else 1  # a language model's logits are large
        evaluator = Evaluator(
            self.settings.for_inference(),
            self.request,
            self.folder,
            self.data,
            generator,
            loss_class(train)(train, self.head, self.reference.values),
            batch_size_for=lambda split: loss_batch_size,
        )
        return evaluator

    def _report_progress(self, evaluator: Evaluator) -> None:
        if time.monotonic() - self.reported_at < _PROGRESS_SECONDS:
            return
        self.reported_at = time.monotonic()
        if evaluator.generator.own_answers:
            self.channel.send(Progress("answers", evaluator.generator.share_answered()))
        else:
            self.channel.send(Progress("losses", evaluator.share_scored))
