"""How training tokenised a prompt and ended an answer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.dialect import Dialect
from sweeper.data.chat.facts import QUESTION
from sweeper.data.prepared import Prepared
from sweeper.data.questions import most_new_tokens
from sweeper.models import architectures, model_files
from sweeper.store.records import VariantRecord

_SAMPLED_EXAMPLES = 200
_LEAST_NEW_TOKENS = 256


@dataclass(frozen=True)
class Prompting:
    tokenizer: Any  # with the template, the pad token and the added tokens of training
    row_format: str
    encoder_decoder: bool
    chat: dict[str, Any]  # what the summary says of the chats, if there were any
    head: dict[str, Any] | None
    stop_tokens: list[int]
    texts: list[str]  # some of those that were trained on
    max_new_tokens: int = _LEAST_NEW_TOKENS  # room for an answer like those of the eval set

    def opening(self, adds_special_tokens: bool) -> str | None:
        """The text to put first, where the tokenizer's own special tokens are not those of training."""
        leading = templates.leading_ids(self.tokenizer) if adds_special_tokens else []
        trained = leading + self.tokenizer("a", add_special_tokens=False)["input_ids"]
        if self.encoder_decoder and adds_special_tokens:
            trained.append(self.tokenizer.eos_token_id)
        if self.tokenizer("a")["input_ids"] == trained:
            return None
        return "".join(self.tokenizer.convert_ids_to_tokens(leading))


def read_prompting(variant: VariantRecord, weights: Path, base: model_files.ModelFiles | None) -> Prompting:
    prepared = Prepared(variant.study.folder.data / str(variant.data))
    if not prepared.summary_file.exists():
        return _from_weights(variant, weights, base)
    tokenizer = model_files.read_tokenizer(prepared.tokenizer, variant.spec.built_in()[0])
    summary = prepared.read_summary()
    split = prepared.split("train")
    examples = (split.sequences(row)[0] for row in range(min(len(split), _SAMPLED_EXAMPLES)))
    questions = prepared.questions("eval", _SAMPLED_EXAMPLES)
    return Prompting(
        tokenizer=tokenizer,
        row_format=summary.format,
        encoder_decoder=summary.encoder_decoder,
        chat=summary.chat.to_json() if summary.chat else {},
        head=summary.head.to_json() if summary.head else None,
        stop_tokens=prepared.stop_tokens(tokenizer),
        texts=[tokenizer.decode(example.ids.tolist()) for example in examples],
        max_new_tokens=max(_LEAST_NEW_TOKENS, most_new_tokens("auto", prepared.split("eval"), questions)),
    )


def _from_weights(variant: VariantRecord, weights: Path, base: model_files.ModelFiles | None) -> Prompting:
    """The study's tokens are gone, so this goes by the spec and by the tokenizer that was saved with the weights."""
    model, data = variant.spec.built_in()
    task = variant.spec.train.task
    tokenizer = model_files.read_tokenizer(weights, model)
    encoder_decoder = bool(base and base.encoder_decoder)
    is_encoder = bool(base and architectures.is_encoder(base.config))
    may_be_chat = data.format in ("auto", "chat", "preference") and task.rows != "labels"
    chat = {}
    stop_tokens = [tokenizer.eos_token_id]
    if may_be_chat and tokenizer.chat_template and not (encoder_decoder or is_encoder):
        dialect = Dialect(tokenizer)
        turns = {"system": data.system, "user": QUESTION}
        chat["messages"] = dialect.convert([{"role": role, "content": text} for role, text in turns.items() if text])
        stop_tokens = tokenizer.convert_tokens_to_ids(list(dialect.stops))
    head = None
    if task.has_head:  # an adapter's merge makes the tokens again, so these weights are a whole model
        config = json.loads((weights / "config.json").read_bytes())
        labels = list(config.get("label2id", ())) if task.rows == "labels" else []
        head = {"labels": labels, "pad_id": config.get("pad_token_id"), "encoder": is_encoder}
    return Prompting(tokenizer, data.format, encoder_decoder, chat, head, stop_tokens, texts=[])
