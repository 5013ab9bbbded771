"""Greedy answers to prompts: each once, in batches of like lengths, shared among the ranks."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers import Cache, DynamicCache, GenerationConfig, StoppingCriteria, StoppingCriteriaList

from sweeper.data.prepared import Prepared
from sweeper.metrics import reasoning
from sweeper.models import architectures
from sweeper.protocol.examples import Question
from sweeper.training import failures
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import deal
from sweeper.training.ranks import Ranks

_MOST_ON_GPU, _MOST_ON_CPU = 256, 64
_LEAST_SHARED = 8  # tokens; fewer are not worth a pass of their own
_FINISHED_SHARE = 1 / 8  # of a batch: then its finished rows are dropped, which costs a copy of the cache


class Wording:
    """Where the answer lies in what a model generates."""

    def __init__(self, prepared: Prepared, tokenizer: Any) -> None:
        self.tokenizer, self.stops = tokenizer, prepared.stop_tokens(tokenizer)
        self.lead = prepared.summary().get("chat", {}).get("answer_lead")  # in a chat, it follows any reasoning

    def end(self, ids: list[int]) -> int | None:
        return next((index for index, token in enumerate(ids) if token in self.stops), None)

    def text(self, ids: list[int], question: Question | None = None) -> str:
        """Reasoning that never closes is kept with its opening marker, by which the metrics know it for no answer."""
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
    """By the keys and values of a row with so many tokens, and the activations of its prompt."""
    config, weight = model.config.get_text_config(), model.get_input_embeddings().weight
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    row_bytes = tokens * width * (2 * getattr(config, "num_hidden_layers", 32) * shared + 24) * weight.element_size()
    return min(int(spare_bytes // row_bytes), _MOST_ON_CPU if weight.is_cpu else _MOST_ON_GPU)


class _Thinned(StoppingCriteria):
    """Interrupts a batch once enough of its rows are finished."""

    def __init__(self, stops: torch.Tensor, share: float, alive: Callable[[], None]) -> None:
        self.stops, self.share, self.alive = stops, share, alive
        self.finished: Any = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        self.alive()
        self.finished = torch.isin(input_ids[:, -1], self.stops.to(input_ids.device)) | self.finished
        return self.finished | (self.finished.float().mean() >= self.share)


@dataclass
class Generator:
    collator: Collator
    ranks: Ranks
    wording: Wording
    max_new_tokens: int
    at_once: int
    in_step: bool = False  # the weights are sharded, so every rank must make each forward pass
    alive: Callable[[], None] = lambda: None
    drops_rows: bool | None = None  # whether this model's finished rows can leave its cache; None until it has run
    shares_beginnings: bool = False  # whether padding may stand in the middle of its prompts

    def own_share(self, model: Any, prompts: Sequence[np.ndarray]) -> dict[int, list[int]]:
        """This rank's generated tokens, by the prompt's index."""
        first = {ids.tobytes(): index for index, ids in enumerate(prompts)}
        distinct, lengths = np.array(list(first.values())), np.array([max(len(ids), 1) for ids in prompts])
        limit = architectures.position_limit(model.config.to_dict()) or math.inf
        # An answer that grows past a border would take the others in its batch along.
        border = self.collator.rotary_border
        room = min(limit, border or math.inf) - lengths[distinct]
        is_alone, found = (room >= 0) & (room < self.max_new_tokens), dict[int, list[int]]()
        for rows, size in ((distinct[is_alone], 1), (distinct[~is_alone], self.at_once)):
            waiting = deal(rows, lengths, self.ranks.rank, self.ranks.size, size, border)
            while waiting:
                part = waiting.pop(0)
                most = int(min(self.max_new_tokens, max(limit - lengths[part].max(initial=1), 1)))
                if (tokens := self._if_it_fits(model, [prompts[row] for row in part], most)) is None:
                    waiting[:0] = np.array_split(part, 2)
                else:
                    found |= zip(part.tolist(), tokens, strict=False)
        return {
            index: found[first[ids.tobytes()]] for index, ids in enumerate(prompts) if first[ids.tobytes()] in found
        }

    def _if_it_fits(self, model: Any, prompts: list[np.ndarray], most: int) -> list[list[int]] | None:
        if len(prompts) > self.at_once:
            return None
        try:
            return self._batch(model, prompts, most) if prompts or self.in_step else []
        except Exception as error:  # ranks that are in step cannot part; the driver starts them again with less
            if failures.kind_of(error) != "memory" or self.in_step or len(prompts) == 1:
                raise
        self.at_once = math.ceil(len(prompts) / 2)
        print(f"Generation ran out of memory, and goes on with {self.at_once} prompts at once.", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        return None

    def _batch(self, model: Any, prompts: list[np.ndarray], most: int) -> list[list[int]]:
        """`generate` would go on computing a finished row until the longest answer ends."""
        if self.drops_rows is None and len(prompts) > 1:
            self.drops_rows = not self.in_step and self._has_plain_cache(model)
        inputs = self._inputs(model, prompts)
        start = 1 if self.collator.decoder_start_id is not None else inputs["input_ids"].shape[1]
        rows, found, made = np.arange(len(inputs["input_ids"])), dict[int, list[int]](), 0
        while True:
            output = self._generate(model, inputs, most - made, _FINISHED_SHARE if self.drops_rows else math.inf)
            tokens = output.sequences[:, start:].tolist()
            found |= zip(rows.tolist(), tokens, strict=True)
            going = [index for index, ids in enumerate(tokens) if len(ids) < most and self.wording.end(ids) is None]
            if not (going and self.drops_rows):
                return [found[row] for row in range(len(prompts))]
            rows, ids, mask = rows[going], output.sequences[going], inputs["attention_mask"]
            (name, cache), made = _cache_of(output), ids.shape[1] - start
            cache.batch_select_indices(torch.tensor(going))
            mask = torch.nn.functional.pad(mask[going], (0, ids.shape[1] - mask.shape[1]), value=1)
            inputs = {"input_ids": ids, "attention_mask": mask, name: cache}

    def _inputs(self, model: Any, prompts: list[np.ndarray]) -> dict[str, Any]:
        """What all the prompts begin with, such as a system prompt, is computed once. The padding comes after it."""
        shortest = min(map(len, prompts), default=0) - 1
        if not (self.shares_beginnings and len(prompts) > 1 and shortest >= _LEAST_SHARED):
            return self.collator.prompts(prompts)
        alike = (np.stack([ids[:shortest] for ids in prompts]) == prompts[0][:shortest]).all(0)
        if (shared := int(np.logical_and.accumulate(alike).sum())) < _LEAST_SHARED:
            return self.collator.prompts(prompts)
        start, rests = self.collator.prompts([prompts[0][:shared]]), [ids[shared:] for ids in prompts]
        name, cache = _cache_of(self._generate(model, start, 1, math.inf))
        cache.batch_repeat_interleave(len(prompts))
        parts = self.collator.prompts(rests).items()
        return {key: torch.cat([start[key].expand(len(rest), -1), rest], 1) for key, rest in parts} | {name: cache}

    def _generate(self, model: Any, inputs: dict[str, Any], most: int, finished_share: float) -> Any:
        greedy = GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_length=0,
            min_new_tokens=0,
            max_new_tokens=most,
            eos_token_id=self.wording.stops,
            pad_token_id=self.collator.pad_id,
            decoder_start_token_id=self.collator.decoder_start_id,
            use_cache=True,
            return_dict_in_generate=True,
        )
        stops = torch.tensor(self.wording.stops, device=self.collator.device)
        criteria = StoppingCriteriaList([_Thinned(stops, finished_share, self.alive)])
        return model.generate(**inputs, generation_config=greedy, stopping_criteria=criteria, synced_gpus=self.in_step)

    def _has_plain_cache(self, model: Any) -> bool:
        """One that holds all of a row's state. Multimodal wrappers and a model's own code may keep more elsewhere."""
        config = model.config
        if config.is_encoder_decoder or config.get_text_config() is not config or "auto_map" in vars(config):
            return False
        _, cache = _cache_of(self._generate(model, self.collator.prompts([]), 1, math.inf))
        plain = transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer
        kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
        # A window, or a bias by distance, would count the padding.
        is_rotary = getattr(config, "rope_parameters", None) and not getattr(config, "alibi", False)
        self.shares_beginnings = bool(is_rotary) and kinds == {plain[0]} and not self.collator.rotary_border
        return kinds <= {*plain}


def _cache_of(output: Any) -> tuple[str, Any]:
    """With its name, which differs between versions of transformers."""
    return next(((name, value) for name, value in output.items() if isinstance(value, Cache)), ("", None))
