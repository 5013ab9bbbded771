"""Greedy answers to prompts: each once, in batches of like lengths, shared among the ranks."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache, GenerationConfig, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sweeper.data.prepared import Prepared
from sweeper.metrics import reasoning
from sweeper.models import architectures
from sweeper.protocol.examples import Question
from sweeper.training import failures
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import deal
from sweeper.training.ranks import Ranks

_MOST_ON_GPU = 256  # prompts in a batch
_MOST_ON_CPU = 64
_LEAST_SHARED = 8  # tokens; fewer are not worth a pass of their own
_FINISHED_SHARE = 1 / 8  # of a batch: then its finished rows are dropped, which costs a copy of the cache


@dataclass(frozen=True)
class AnswerDecoder:
    """Finds the answer in the tokens that a model generates."""

    tokenizer: Any
    stops: list[int]
    lead: str | None = None  # in a chat, what the answer comes after, behind any reasoning

    @classmethod
    def of(cls, prepared: Prepared, tokenizer: Any) -> "AnswerDecoder":
        chat = prepared.read_summary().chat
        return cls(tokenizer, prepared.stop_tokens(tokenizer), lead=chat.answer_lead if chat else None)

    def end(self, ids: list[int]) -> int | None:
        """Returns the index of the first stop token, if there is one."""
        return next((index for index, token in enumerate(ids) if token in self.stops), None)

    def text(self, ids: list[int], question: Question | None = None) -> str:
        """Returns the answer. Reasoning that never closes keeps its opening marker, which tells the metrics."""
        ids = ids[: self.end(ids)]
        marked = str(self.tokenizer.decode(ids))
        if question and (block := reasoning.opened_by(question.prompt)):
            # Outside a chat, the task may be to write the reasoning alone.
            must_close = self.lead is not None or block.closer in question.reference
            if must_close and block.closer not in marked:
                return block.opener + marked
        if self.lead is not None:
            return marked.rpartition(self.lead)[2]
        if reasoning.unclosed(marked):
            return marked
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def batch_size_for(model: Any, width: int, tokens: int, spare_bytes: int) -> int:
    """Returns how many rows of so many tokens fit, by their keys and values and the activations of their prompts."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    layers = getattr(config, "num_hidden_layers", 32)
    row_bytes = tokens * width * (2 * layers * key_share + 24) * model.dtype.itemsize
    return min(int(spare_bytes // row_bytes), _MOST_ON_CPU if model.device.type == "cpu" else _MOST_ON_GPU)


class _EnoughRowsFinished(StoppingCriteria):
    """Interrupts a batch once that share of its rows is finished."""

    def __init__(self, stops: torch.Tensor, share: float, pulse: Callable[[], None]) -> None:
        self.stops = stops
        self.share = share
        self.pulse = pulse
        self.finished: Any = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        self.pulse()
        self.finished = torch.isin(input_ids[:, -1], self.stops.to(input_ids.device)) | self.finished
        return self.finished | (self.finished.float().mean() >= self.share)


@dataclass
class Generator:
    collator: Collator
    ranks: Ranks
    decoder: AnswerDecoder
    max_new_tokens: int
    batch_size: int
    in_lockstep: bool = False  # the weights are sharded, so every rank must make each forward pass
    pulse: Callable[[], None] = lambda: None
    drops_rows: bool | None = None  # whether this model's finished rows can leave its cache; None until it has run
    shares_beginnings: bool = False  # whether padding may stand in the middle of its prompts

    def rank_answers(self, model: Any, prompts: Sequence[np.ndarray]) -> dict[int, list[int]]:
        """Returns the generated tokens for this rank's share of the prompts, by the prompt's index."""
        index_by_content = {ids.tobytes(): index for index, ids in enumerate(prompts)}
        distinct = np.array(list(index_by_content.values()))
        lengths = np.array([max(len(ids), 1) for ids in prompts])
        position_limit = architectures.position_limit(model.config.to_dict()) or math.inf
        # An answer that grows past a border would take the others in its batch along.
        room = min(position_limit, self.collator.rotary_border or math.inf) - lengths[distinct]
        may_cross = (room >= 0) & (room < self.max_new_tokens)
        generated = self._answer_rows(model, prompts, self._deal(distinct[may_cross], lengths, 1), position_limit)
        batches = self._deal(distinct[~may_cross], lengths, self.batch_size)
        generated |= self._answer_rows(model, prompts, batches, position_limit)
        answers = {}
        for index, ids in enumerate(prompts):
            twin = index_by_content[ids.tobytes()]
            if twin in generated:
                answers[index] = generated[twin]
        return answers

    def _deal(self, rows: np.ndarray, lengths: np.ndarray, batch_size: int) -> list[np.ndarray]:
        return deal(rows, lengths, self.ranks.rank, self.ranks.size, batch_size, self.collator.rotary_border)

    def _answer_rows(
        self, model: Any, prompts: Sequence[np.ndarray], batches: list[np.ndarray], position_limit: float
    ) -> dict[int, list[int]]:
        """Answers each batch of rows, in halves if it does not fit."""
        generated: dict[int, list[int]] = {}
        while batches:
            rows = batches.pop(0)
            batch = [prompts[row] for row in rows]
            longest = max([1, *map(len, batch)])
            most_tokens = int(min(self.max_new_tokens, max(position_limit - longest, 1)))
            tokens = self._if_it_fits(model, batch, most_tokens)
            if tokens is None:
                batches[:0] = np.array_split(rows, 2)
            else:
                generated.update(zip(rows.tolist(), tokens, strict=False))
        return generated

    def _if_it_fits(self, model: Any, prompts: list[np.ndarray], most_tokens: int) -> list[list[int]] | None:
        if len(prompts) > self.batch_size:
            return None
        if not prompts and not self.in_lockstep:
            return []
        try:
            return self._answer_batch(model, prompts, most_tokens)
        except Exception as error:  # ranks that are in lockstep cannot part; the driver starts them again with less
            if failures.kind_of(error) != "memory" or self.in_lockstep or len(prompts) == 1:
                raise
        self.batch_size = math.ceil(len(prompts) / 2)
        print(f"Generation ran out of memory, and goes on with {self.batch_size} prompts at once.", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        return None

    def _answer_batch(self, model: Any, prompts: list[np.ndarray], most_tokens: int) -> list[list[int]]:
        """Drops finished rows now and then. `generate` would go on computing them until the longest answer ends."""
        if self.drops_rows is None and len(prompts) > 1:
            self.drops_rows = not self.in_lockstep and self._has_plain_cache(model)
        inputs = self._inputs(model, prompts)
        answer_start = inputs["input_ids"].shape[1] if self.collator.decoder_start_id is None else 1
        finished_share = _FINISHED_SHARE if self.drops_rows else math.inf
        rows = np.arange(len(inputs["input_ids"]))
        answers: dict[int, list[int]] = {}
        tokens_made = 0
        while True:
            output = self._generate(model, inputs, most_tokens - tokens_made, finished_share)
            tokens = output.sequences[:, answer_start:].tolist()
            answers.update(zip(rows.tolist(), tokens, strict=True))
            unfinished = self._unfinished(tokens, most_tokens)
            if not (unfinished and self.drops_rows):
                return [answers[row] for row in range(len(prompts))]
            rows = rows[unfinished]
            tokens_made = output.sequences.shape[1] - answer_start
            inputs = _inputs_to_go_on(output, inputs["attention_mask"], unfinished)

    def _unfinished(self, tokens: list[list[int]], most_tokens: int) -> list[int]:
        return [index for index, ids in enumerate(tokens) if len(ids) < most_tokens and self.decoder.end(ids) is None]

    def _inputs(self, model: Any, prompts: list[np.ndarray]) -> dict[str, Any]:
        """Computes once what all the prompts begin with, such as a system prompt. The padding comes after it."""
        shared = 0
        if self.shares_beginnings and len(prompts) > 1:
            shared = _shared_length(prompts)
        if shared < _LEAST_SHARED:
            return self.collator.prompts(prompts)
        beginning = self.collator.prompts([prompts[0][:shared]])
        cache_name, cache = _cache_of(self._generate(model, beginning, 1, math.inf))
        cache.batch_repeat_interleave(len(prompts))
        inputs = {}
        for name, rest in self.collator.prompts([ids[shared:] for ids in prompts]).items():
            inputs[name] = torch.cat([beginning[name].expand(len(rest), -1), rest], 1)
        return inputs | {cache_name: cache}

    def _generate(self, model: Any, inputs: dict[str, Any], most_tokens: int, finished_share: float) -> Any:
        greedy = GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_length=0,
            min_new_tokens=0,
            max_new_tokens=most_tokens,
            eos_token_id=self.decoder.stops,
            pad_token_id=self.collator.pad_id,
            decoder_start_token_id=self.collator.decoder_start_id,
            use_cache=True,
            return_dict_in_generate=True,
        )
        stops = torch.tensor(self.decoder.stops, device=self.collator.device)
        criteria = StoppingCriteriaList([_EnoughRowsFinished(stops, finished_share, self.pulse)])
        return model.generate(
            **inputs, generation_config=greedy, stopping_criteria=criteria, synced_gpus=self.in_lockstep
        )

    def _has_plain_cache(self, model: Any) -> bool:
        """Tells whether the cache holds all of a row's state, and notes whether prompts can share a beginning."""
        config = model.config
        # Multimodal wrappers and a model's own code may keep more elsewhere.
        if config.is_encoder_decoder or config.get_text_config() is not config or "auto_map" in vars(config):
            return False
        _, cache = _cache_of(self._generate(model, self.collator.prompts([]), 1, math.inf))
        if type(cache) is not DynamicCache:
            return False
        layer_classes = {type(layer) for layer in cache.layers}
        # A window, or a bias by distance, would count the padding.
        is_rotary = getattr(config, "rope_parameters", None) and not getattr(config, "alibi", False)
        self.shares_beginnings = bool(is_rotary) and layer_classes == {DynamicLayer} and not self.collator.rotary_border
        return layer_classes <= {DynamicLayer, DynamicSlidingWindowLayer}


def _shared_length(prompts: list[np.ndarray]) -> int:
    """Returns how many tokens all the prompts begin with, leaving each at least one of its own."""
    most = max(min(map(len, prompts)) - 1, 0)
    is_alike = (np.stack([ids[:most] for ids in prompts]) == prompts[0][:most]).all(0)
    return int(np.logical_and.accumulate(is_alike).sum())


def _inputs_to_go_on(output: Any, mask: torch.Tensor, rows: list[int]) -> dict[str, Any]:
    """Returns the inputs with which `generate` goes on for those rows alone."""
    ids = output.sequences[rows]
    cache_name, cache = _cache_of(output)
    cache.batch_select_indices(torch.tensor(rows))
    mask = torch.nn.functional.pad(mask[rows], (0, ids.shape[1] - mask.shape[1]), value=1)
    return {"input_ids": ids, "attention_mask": mask, cache_name: cache}


def _cache_of(output: Any) -> tuple[Any, Any]:
    """Returns the cache's name, which differs between versions of transformers, and the cache. Both may be None."""
    for name, value in output.items():
        if isinstance(value, Cache):
            return name, value
    return None, None
