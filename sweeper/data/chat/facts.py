"""What training and export must know of a study's template and tokens, once all its rows are read."""

import re
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.rows.examples import Conversation
from sweeper.data.tokens.encoder import Encoder
from sweeper.models.model_files import ModelFiles
from sweeper.spec.chat_templates import markers_in

QUESTION = "What can you help me with?"  # stands in for a row in the model card


def gather(encoder: Encoder, files: ModelFiles) -> dict[str, Any]:
    tokenizer, model, warn = encoder.tokenizer, encoder.model, encoder.notes.warn
    size = (files.config.get("text_config") or files.config).get("vocab_size") or len(tokenizer)
    trained = set(tokenizer.convert_tokens_to_ids(model.added_tokens))
    if model.chat_template:  # a named template brings its markers
        brought = markers_in(templates.source_of(tokenizer))
        trained |= {id for id, token in encoder.added.items() if token in brought and id >= size}
    for name in model.chat_template_args:
        if not re.search(rf"\b{name}\b", encoder.given_template):
            warn(f"model.chat_template_args.{name} has no effect: the chat template does not use it.")
    facts: dict[str, Any] = {"stop_tokens": []}  # beside EOS
    if encoder.systems:
        dialect = encoder.chat.dialect
        stops = tokenizer.convert_tokens_to_ids(list(dialect.stops))
        # A model that does not stop at the end of a turn was never tuned on these markers, whatever its vocabulary has.
        if stops[0] not in (*files.stop_tokens, tokenizer.eos_token_id):
            markers = {id for id in encoder.markers if encoder.added[id].strip()} - {*encoder.bos, encoder.eos}
            if markers - trained:
                shown = " ".join(encoder.added[id] for id in sorted(markers - trained))
                warn(f"The model does not stop at {dialect.stop} yet, so these embeddings are trained too: {shown}")
            trained |= markers
        if dialect.closes_in_text:
            warn(
                f"The chat template ends a turn with text that is no token, so {dialect.stop} is trained after it.\n"
                "  List the template's markers in model.added_tokens."
            )
        facts["stop_tokens"] = stops
        facts["chat"] = {
            "answer_lead": dialect.answer_lead,
            "messages": _first_messages(encoder),
            "systems_vary": len(encoder.systems) > 1,
            "has_tools": encoder.has_tools,
        }
    return facts | {"trained_tokens": sorted(trained)}


def _first_messages(encoder: Encoder) -> list[dict[str, Any]]:
    """How to put a question as training did, with the system prompt that the spec gives or that all rows share."""
    system = next(iter(encoder.systems)) if len(encoder.systems) == 1 else encoder.data.system
    turns = {"system": system, "user": QUESTION, "assistant": "."}
    chat = Conversation([{"role": role, "content": text} for role, text in turns.items() if text])
    return encoder.chat.dialect.spoken(encoder.chat.with_system_placed(chat.messages, None, lambda what: None))
