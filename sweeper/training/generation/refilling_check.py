"""Whether continuous batching gives a model's answers as `generate` does."""

from typing import Any

import numpy as np
import torch

from sweeper.training import compat, failures
from sweeper.training.batching.collator import Collator
from sweeper.training.generation.cache import CachedModel
from sweeper.training.kernels.packing_check import keeps_packed_examples_apart

# With any of these in a model's generation config, greedy decoding is more than taking the likeliest token.
_STEERING = (
    "bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty",
    "forced_bos_token_id", "forced_eos_token_id", "guidance_scale", "sequence_bias", "suppress_tokens",
    "watermarking_config",
)  # fmt: skip
_TOLERANCE = 0.1  # of the logits' spread. It allows for 16 bits, and the check of packing finds what is subtler


def can_refill(model: Any, collator: Collator) -> bool:
    """Tries it. The model's tokens must meet only in attention, and it must take their positions as they are given."""
    if model.config.is_encoder_decoder or compat.attention_of(model) != "sdpa" or collator.rotary_border:
        return False
    if any(getattr(model.generation_config, name, None) for name in _STEERING):
        return False
    vocabulary = model.config.get_text_config().vocab_size
    try:
        is_apart = keeps_packed_examples_apart(model, model.get_output_embeddings(), collator, vocabulary)
        return is_apart and _error_through_cache(model, collator, vocabulary) <= _TOLERANCE
    except Exception as error:
        if failures.kind_of(error) == "memory":
            raise
        print(f"This model cannot run over sweeper's cache: {error!r}", flush=True)
        return False


def _error_through_cache(model: Any, collator: Collator, vocabulary: int) -> float:
    """Returns how far two sequences' last logits are from those that each has alone, and with no cache."""
    random = np.random.RandomState(0)
    sequences = [random.randint(vocabulary, size=length) for length in (9, 5)]
    cached = CachedModel(model, collator, rows=2, length=9)
    cached.read(0, [ids[:-2] for ids in sequences], start=0)
    for back in (2, 1):
        tokens = collator.tensor(np.array([ids[-back] for ids in sequences]))
        positions = collator.tensor(np.array([len(ids) - back for ids in sequences]))
        found = cached.step(tokens, positions, last_position=8).float()
    alone = [model(input_ids=collator.tensor(ids[None]), use_cache=False).logits[0, -1] for ids in sequences]
    expected = torch.stack(alone).to(found)
    return float(((found - expected).std(1) / expected.std(1)).max())
