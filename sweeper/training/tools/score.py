"""Work on saved weights, in one process: scoring them on a split, and merging them into their base model."""

import functools
import gc
from pathlib import Path
from typing import Any

import numpy as np
from peft import PeftModel
from transformers import AutoTokenizer

from sweeper.client.channel import Channel
from sweeper.data.prepared import Prepared
from sweeper.data.questions import most_new_tokens
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Evaluation, Finished, Request
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training.batching.collator import Collator
from sweeper.training.chaining import EarlierAdapter
from sweeper.training.evaluation.evaluator import EvalData, Evaluator
from sweeper.training.evaluation.generation import Generator, Wording
from sweeper.training.evaluation.reference import Reference
from sweeper.training.kernels import logits
from sweeper.training.model import load_base, rotary_border
from sweeper.training.objectives import loss_of
from sweeper.training.ranks import Ranks
from sweeper.training.tools import merge

GENERATED_AT_ONCE = 16


def run(request: Request, folder: AttemptFolder) -> None:
    assert request.tool and request.data_path and request.model_path
    gc.enable()
    spec = Spec.model_validate(request.spec)
    if dtype := request.tool.get("dtype"):  # the untuned model is then measured in that type too
        spec = spec.with_settings({"model.dtype": dtype})
    trial, ranks = TrialSettings.of(spec, {}), Ranks(request.device, 1)
    settings, prepared = trial.model, Prepared(Path(request.data_path))
    weights = request.tool["weights"]  # None for the untuned model
    tokenizer = AutoTokenizer.from_pretrained(prepared.tokenizer, trust_remote_code=settings.trust_remote_code)
    rows, head = prepared.trained_tokens(), prepared.summary().get("head", {})
    data, reference = (
        EvalData.of(request, request.tool["split"], spec.most_answers),
        Reference(prepared, trial, ranks),
    )
    loss = loss_of(trial.train, head, reference.values)

    def load(path: Path, on_host: bool = False, **changes: Any) -> Any:
        return load_base(trial.for_inference(**changes), path, rows, ranks, on_host, head)

    def evaluator_for(model: Any, at_once: int) -> Evaluator:
        start = model.generation_config.decoder_start_token_id if model.config.is_encoder_decoder else None
        collator = Collator(tokenizer.pad_token_id, ranks.device, start, rotary_border=rotary_border(model.eval()))
        collator.logits = logits.probe(model, model, collator)
        most = most_new_tokens(spec.sweep.generation.max_new_tokens, data.split, data.questions)
        generator = Generator(collator, ranks, Wording(prepared, tokenizer), most, at_once)
        scored = at_once if head else 1
        return Evaluator(trial.for_inference(), request, folder, data, generator, loss, lambda split: scored)

    def load_untuned() -> Any:
        untuned = load(base_path)
        if settings.adapter:
            EarlierAdapter(prepared.adapter, untuned).apply(trial.for_inference(), ranks.device)
        return untuned

    def complete_reference() -> None:
        """With the untuned model alone in memory."""
        untuned = load_untuned()
        compute = functools.partial(evaluator_for(untuned, 1).outputs, untuned, untuned, data.split)
        reference.fill(data.split, np.arange(len(data.split)), compute, lambda: True)

    base_path, quantization = Path(request.model_path), request.tool.get("quantization", settings.quantization)
    if trial.task.needs_reference and reference.missing(data.split, np.arange(len(data.split))):
        complete_reference()
        gc.collect()
    if into := request.tool.get("into"):
        base = load(base_path, on_host=True, quantization=quantization, attention="eager")
        merged = merge.merged(merge.dequantised(base), weights)
        merge.save(merged, Path(into), base_path, trial.task.has_head)
        del base, merged
        gc.collect()
        model = load(Path(into), quantization="none")  # what is scored is what was written
    elif weights is None:
        model = load_untuned()
    elif trial.trains_base:
        model = load(Path(weights))
    else:
        model = PeftModel.from_pretrained(load(base_path, quantization=quantization), weights)
    evaluator = evaluator_for(model, 1 if quantization == "int8" and not into else GENERATED_AT_ONCE)
    metrics, examples = evaluator.evaluate(model, model, untuned=weights is None)
    details = examples.details()
    if into and evaluator.only_samples:
        details |= evaluator.samples(model).details()
    channel = Channel(folder, speaks=True)
    channel.send(Evaluation(1.0, metrics, example_losses=examples.losses, details=details))
    channel.send(Finished("complete"))
