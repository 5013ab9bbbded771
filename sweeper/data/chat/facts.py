"""Gathers what training and export must know of a study's template and tokens, once all its rows are read."""

import re
from dataclasses import dataclass

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.summary import ChatFacts
from sweeper.data.tokens.chat_encoder import ChatEncoder
from sweeper.data.tokens.encoder import Encoder
from sweeper.models import architectures
from sweeper.models.model_files import ModelFiles
from sweeper.spec.inputs.chat_templates import markers_in

QUESTION = "What can you help me with?"  # stands in for a row in the model card


@dataclass(frozen=True)
class TokenFacts:
    """Holds the parts of a `Summary` that follow from the tokenizer and its template."""

    stop_tokens: list[int]
    trained_tokens: set[int]
    chat: ChatFacts | None  # None if no row was a conversation


def gather(chats: ChatEncoder, files: ModelFiles) -> TokenFacts:
    """Returns the facts, and adds the warnings about the template to the encoder's notes."""
    encoder = chats.encoder
    trained_tokens = _new_tokens(encoder, files)
    for name in encoder.model.chat_template_args:
        if not re.search(rf"\b{name}\b", encoder.given_template):
            encoder.notes.warn(f"model.chat_template_args.{name} has no effect: the chat template does not use it.")
    if not chats.system_prompts:
        return TokenFacts(stop_tokens=[], trained_tokens=trained_tokens, chat=None)

    dialect = chats.renderer.dialect
    stop_tokens = encoder.tokenizer.convert_tokens_to_ids(list(dialect.stops))
    # A model that does not stop at the end of a turn was never tuned on these markers, whatever its vocabulary has.
    if stop_tokens[0] not in (*files.stop_tokens, encoder.tokenizer.eos_token_id):
        trained_tokens |= _untuned_markers(chats, already_trained=trained_tokens)
    if dialect.ends.closes_in_text:
        encoder.notes.warn(
            f"The chat template ends a turn with text that is no token, so {dialect.ends.stop} is trained after it.\n"
            "  List the template's markers in model.added_tokens."
        )
    chat = ChatFacts(
        answer_lead=dialect.answer_lead,
        messages=_first_messages(chats),
        systems_vary=len(chats.system_prompts) > 1,
        has_tools=chats.has_tools,
    )
    return TokenFacts(stop_tokens=stop_tokens, trained_tokens=trained_tokens, chat=chat)


def _new_tokens(encoder: Encoder, files: ModelFiles) -> set[int]:
    """Returns the tokens that the spec adds: `model.added_tokens`, and the markers that a named template brings."""
    tokenizer = encoder.tokenizer
    new_tokens = set(tokenizer.convert_tokens_to_ids(encoder.model.added_tokens))
    if encoder.model.chat_template:
        vocabulary_size = architectures.text_config(files.config).get("vocab_size") or len(tokenizer)
        markers = markers_in(templates.source_of(tokenizer))
        for token_id, token in encoder.vocabulary.added.items():
            if token in markers and token_id >= vocabulary_size:
                new_tokens.add(token_id)
    return new_tokens


def _untuned_markers(chats: ChatEncoder, already_trained: set[int]) -> set[int]:
    """Returns the other markers that the conversations hold, and warns that they are trained too."""
    vocabulary = chats.vocabulary
    markers = {token_id for token_id in chats.markers if vocabulary.added[token_id].strip()}
    markers -= {*vocabulary.bos, vocabulary.eos, *already_trained}
    if markers:
        stop = chats.renderer.dialect.ends.stop
        shown = " ".join(vocabulary.added[token_id] for token_id in sorted(markers))
        chats.encoder.notes.warn(f"The model does not stop at {stop} yet, so these embeddings are trained too: {shown}")
    return markers


def _first_messages(chats: ChatEncoder) -> list[Message]:
    """Puts a question as training did, with the system prompt that all rows share, or else the spec's."""
    system = chats.encoder.data.system
    if len(chats.system_prompts) == 1:
        (system,) = chats.system_prompts
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "."}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    renderer = chats.renderer
    context = renderer.context_of(messages, tools=None, note=lambda what: None)
    return renderer.dialect.convert(context)
