"""Chooses how the texts of a classifier or a reward model are padded."""

from dataclasses import replace

from sweeper.data.summary import HeadFacts
from sweeper.data.tokens.pools import Reader
from sweeper.data.tokens.token_files import Split


def settle_padding(reader: Reader, splits: list[Split]) -> HeadFacts:
    """Gives the reader's tokenizer a pad token that ends no text, and returns what the head needs to know.

    transformers reads a decoder's score at the last token that is not the pad token.
    """
    tokenizer = reader.tokenizer
    last_tokens: set[int] = set()
    for split in splits:
        last_tokens |= split.last_tokens()
    candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
    pad_id = next((token for token in candidates if token is not None and token not in last_tokens), None)
    if pad_id is None:
        filler_id = _lowest_other(last_tokens)
    else:
        filler_id = pad_id
        if pad_id != tokenizer.pad_token_id:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    if not reader.is_encoder:
        tokenizer.padding_side = "right"  # a table of positions counts from the first token
    return HeadFacts(
        labels=reader.label_names,
        pad_id=pad_id,
        filler_id=filler_id,
        is_encoder=reader.is_encoder,
        has_token_types=reader.text_encoder is not None and reader.text_encoder.has_token_types,
        label_spread=reader.label_spread,
    )


def with_free_filler(head: HeadFacts, splits: list[Split]) -> HeadFacts:
    """Returns the facts for more texts than they were settled on, of which one may end with the filler."""
    last_tokens = set().union(*(split.last_tokens() for split in splits))
    if head.filler_id not in last_tokens:
        return head
    return replace(head, filler_id=_lowest_other(last_tokens))


def _lowest_other(tokens: set[int]) -> int:
    return min(set(range(len(tokens) + 1)) - tokens)
