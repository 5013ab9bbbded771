"""Finds out how training tokenised a prompt and ended an answer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.dialect import Dialect
from sweeper.data.chat.facts import QUESTION
from sweeper.data.prepared import Prepared
from sweeper.data.questions import most_new_tokens
from sweeper.data.summary import ChatFacts
from sweeper.models import architectures, model_files
from sweeper.store.records import VariantRecord

_SAMPLED_EXAMPLES = 200
_LEAST_NEW_TOKENS = 256


@dataclass(frozen=True)
class Head:
    """Describes the head of a classifier, a regression or a reward model."""

    pad_id: int | None  # a special token that ends no text, if there is one
    is_encoder: bool


@dataclass(frozen=True, kw_only=True)
class Prompting:
    tokenizer: Any  # with the template, the pad token and the added tokens of training
    row_format: str
    encoder_decoder: bool
    chat: ChatFacts | None  # None if no row was a conversation
    head: Head | None
    stop_tokens: list[int]
    texts: list[str]  # some of those that were trained on
    max_new_tokens: int = _LEAST_NEW_TOKENS  # room for an answer like those of the eval set

    def opening(self, adds_special_tokens: bool) -> str | None:
        """Returns the text to put first, where the tokenizer's own special tokens are not those of training."""
        leading = templates.leading_ids(self.tokenizer) if adds_special_tokens else []
        trained = leading + self.tokenizer("a", add_special_tokens=False)["input_ids"]
        if self.encoder_decoder and adds_special_tokens:
            trained.append(self.tokenizer.eos_token_id)
        if self.tokenizer("a")["input_ids"] == trained:
            return None
        return "".join(self.tokenizer.convert_ids_to_tokens(leading))


def read_prompting(variant: VariantRecord, weights: Path, base: model_files.ModelFiles | None) -> Prompting:
    """Reads it from the study's tokens, or where those are gone, from the trial's weights."""
    prepared = Prepared(variant.study.folder.data / str(variant.data))
    if prepared.summary_file.exists():
        return _from_tokens(variant, prepared)
    return _from_weights(variant, weights, base)


def _from_tokens(variant: VariantRecord, prepared: Prepared) -> Prompting:
    model, _ = variant.spec.built_in()
    tokenizer = model_files.read_tokenizer(prepared.tokenizer, model)
    summary = prepared.read_summary()
    head = None
    if summary.head:
        head = Head(summary.head.pad_id, summary.head.is_encoder)
    split = prepared.split("train")
    examples = [split.sequences(row)[0] for row in range(min(len(split), _SAMPLED_EXAMPLES))]
    questions = prepared.questions("eval", _SAMPLED_EXAMPLES)
    return Prompting(
        tokenizer=tokenizer,
        row_format=summary.format,
        encoder_decoder=summary.encoder_decoder,
        chat=summary.chat,
        head=head,
        stop_tokens=prepared.stop_tokens(tokenizer),
        texts=[tokenizer.decode(example.ids.tolist()) for example in examples],
        max_new_tokens=max(_LEAST_NEW_TOKENS, most_new_tokens("auto", prepared.split("eval"), questions)),
    )


def _from_weights(variant: VariantRecord, weights: Path, base: model_files.ModelFiles | None) -> Prompting:
    """Goes by the spec, and by the tokenizer that was saved with the weights."""
    model, data = variant.spec.built_in()
    task = variant.spec.train.task
    tokenizer = model_files.read_tokenizer(weights, model)
    encoder_decoder = base is not None and base.encoder_decoder
    is_encoder = base is not None and architectures.is_encoder(base.config)

    chat = None
    stop_tokens = [tokenizer.eos_token_id]
    may_be_chat = data.format in ("auto", "chat", "preference") and task.rows != "labels"
    if may_be_chat and tokenizer.chat_template and not (encoder_decoder or is_encoder):
        dialect = Dialect(tokenizer)
        chat = _usual_chat(dialect, data.system)
        stop_tokens = tokenizer.convert_tokens_to_ids(list(dialect.stops))
    head = None
    if task.has_head:
        head = _saved_head(weights, is_encoder)
    return Prompting(
        tokenizer=tokenizer,
        row_format=data.format,
        encoder_decoder=encoder_decoder,
        chat=chat,
        head=head,
        stop_tokens=stop_tokens,
        texts=[],
    )


def _usual_chat(dialect: Dialect, system: str | None) -> ChatFacts:
    """Returns what can be said of the conversations without having seen them."""
    messages = [{"role": "user", "content": QUESTION}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return ChatFacts(answer_lead=None, messages=dialect.convert(messages), systems_vary=False, has_tools=False)


def _saved_head(weights: Path, is_encoder: bool) -> Head:
    """Reads it from the config of a whole model. No adapter gets here, since its merge makes the tokens again."""
    config = json.loads((weights / "config.json").read_bytes())
    return Head(config.get("pad_token_id"), is_encoder)
