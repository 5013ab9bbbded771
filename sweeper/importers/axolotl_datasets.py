"""Reads an entry of Axolotl's `datasets`, whose `type` says how a row becomes a prompt and an answer."""

import string

from sweeper.importers.config import Config, is_here
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import Source
from sweeper.importers.shared import datasets, sources
from sweeper.importers.shared.datasets import Dataset, RowFormat, cell, if_filled

_HARMLESS = r"ds_type|trust_remote_code|preprocess_shards|chat_template(_jinja)?|train_on_split"
_NEUTRAL = {
    "roles_to_train": ["assistant"], "train_on_eos": "turn", "train_on_eot": "turn", "drop_system_message": False,
    "field_thinking": "reasoning_content",
}  # fmt: skip
_CHATS = ("chat_template", "sharegpt", "chatml", "llama3", "bradley_terry", "orpo")
# What may follow the dot in a type of pairs, and the prompt's column where the type fixes one.
_PAIR_STYLES = {
    "default": "messages", "icr": "input", "intel": "question", "prompt_pairs": "prompt",
    "argilla": None, "argilla_chat": None, "ultra": None, "chat_template": None,
}  # fmt: skip
_PAIR_COLUMN_KEYS = {"prompt": "field_messages", "chosen": "field_chosen", "rejected": "field_rejected"}
_USUAL_PROMPTS = ("prompt", "input", "question", "instruction")  # as chatml.default and llama3.default try them
_ALPACA = (
    "Below is an instruction that describes a task"
    + if_filled("input", ", paired with an input that provides further context")
    + ". Write a response that appropriately completes the request.\n\n"
    + f"### Instruction:\n{cell('instruction')}\n\n"
    + if_filled("input", f"### Input:\n{cell('input')}\n\n")
    + "### Response:\n"
)


def is_chat(entry: Config) -> bool:
    kind = entry.raw("type")
    return isinstance(kind, str) and kind.partition(".")[0] in _CHATS


def read(draft: Draft, entry: Config, is_eval: bool) -> Dataset:
    default_split = "train"
    # Axolotl's loader for DPO and ORPO takes the train split of a test dataset too.
    if is_eval and draft.objective in ("sft", "reward"):
        default_split = "test"
    entry_sources = _sources(draft, entry, entry.text("split", default_split), is_eval)
    if draft.objective == "sft":
        row_format = _supervised_format(draft, entry)
    else:
        row_format = _pair_format(draft, entry, entry_sources[0])
    draft.lose_unread(entry, _HARMLESS, _NEUTRAL)
    return Dataset(entry, entry.first_written("path", "data_files"), entry_sources, row_format)


def _sources(draft: Draft, entry: Config, split: str, is_eval: bool) -> list[Source]:
    subset = entry.text("name")
    paths = [entry.path(file) for file in sources.data_files(entry, split)]
    # Beside a folder, Axolotl's data_files start from the working directory, and not from that folder.
    if paths and entry.path(entry.text("path", "")).is_dir() and all(map(is_here, paths)):
        return sources.in_files(draft, entry, "data_files", paths, split)
    return sources.as_load_dataset(draft, entry, "path", subset, split, is_eval)


def _supervised_format(draft: Draft, entry: Config) -> RowFormat:
    if isinstance(entry.raw("type"), dict):
        return _custom_prompt_format(draft, entry.section("type"))
    kind = entry.text("type")
    if kind == "alpaca":
        exact = {"columns": {"completion": "output"}, "template": {"prompt": _ALPACA}}
        return RowFormat(exact, shared={}, lost_if_shared="its prompts lack Alpaca's opening sentences.")
    if kind == "completion":
        return _text_format(entry.text("field", "text"))
    if kind == "chat_template":
        return _chat_format(draft, entry, default_column="messages")
    if kind == "sharegpt":
        return _chat_format(draft, entry, default_column="conversations")
    what = f"rows of type {kind}" if kind else "rows that are already tokens"
    raise entry.cannot_train("type", what, "It reads alpaca, chat_template, completion, and a type with a format.")


def _text_format(column: str) -> RowFormat:
    exact = {"columns": {"text": column}, "too_long": "split"}
    if column == "text":
        return RowFormat(exact, shared={}, lost_if_shared="its long texts are not split.")
    return RowFormat(exact)


def _chat_format(draft: Draft, entry: Config, default_column: str) -> RowFormat:
    _refuse_unusual_turns(draft, entry)
    columns = {"messages": entry.text("field_messages", default_column)}
    tools = entry.text("field_tools", "tools")
    if tools != "tools":
        columns["tools"] = tools
    if columns in ({"messages": "messages"}, {"messages": "conversations"}):
        return RowFormat({"columns": columns}, shared={})
    return RowFormat({"columns": columns})


def _refuse_unusual_turns(draft: Draft, entry: Config) -> None:
    properties = entry.section("message_property_mappings")
    roles = entry.section("roles")
    for kind in ("role", "content"):
        datasets.refuse_unusual_word(properties, kind, kind)
        datasets.refuse_unusual_word(entry, f"message_field_{kind}", kind)
    for kind in ("user", "assistant", "system", "tool"):
        datasets.refuse_unusual_word(roles, kind, kind)
    draft.lose_unread(properties)
    draft.lose_unread(roles)


def _custom_prompt_format(draft: Draft, custom: Config) -> RowFormat:
    """Reads a `type` that is a mapping, with the user's own columns and format strings."""
    columns = {role: custom.text(f"field_{role}", role) for role in ("instruction", "input", "output", "system")}
    cells = {role: cell(columns[role]) for role in ("instruction", "input")}
    prompt = _format_as_jinja(custom, "format", "{instruction} {input} ", cells)
    without_input = _format_as_jinja(custom, "no_input_format", "{instruction} ", cells)
    if custom.has("format") and not custom.has("no_input_format"):
        draft.assume(
            f"{custom.label('format')} has no no_input_format beside it, so as in Axolotl, a row without an input has "
            "its bare instruction for a prompt."
        )
    if without_input != prompt:
        prompt = if_filled(columns["input"], prompt, otherwise=without_input)
    prompt = _system_prompt(custom, columns["system"]) + prompt
    draft.lose_unread(custom)
    return RowFormat({"columns": {"completion": columns["output"]}, "template": {"prompt": prompt}})


def _system_prompt(custom: Config, column: str) -> str:
    """Returns Jinja for a row's own system prompt, or else for the config's."""
    default = custom.text("system_prompt")
    from_row = _format_as_jinja(custom, "system_format", "{system}", {"system": cell(column)})
    jinja = if_filled(column, from_row)
    if default:  # Only a row without the column gets it, and not one whose cell is empty.
        from_config = _format_as_jinja(custom, "system_format", "{system}", {"system": _literal(default)})
        jinja += f"{{% if {column!r} not in row %}}{from_config}{{% endif %}}"
    return jinja


def _pair_format(draft: Draft, entry: Config, source: Source) -> RowFormat:
    if isinstance(entry.raw("type"), dict):
        custom = entry.section("type")
        row_format = _custom_pair_format(custom)
        draft.lose_unread(custom)
        return row_format
    kind = entry.text("type")
    if kind is None:
        return RowFormat()
    if kind == "user_defined.default":
        return _custom_pair_format(entry)
    return _chat_pair_format(draft, entry, kind, source)


def _chat_pair_format(draft: Draft, entry: Config, kind: str, source: Source) -> RowFormat:
    family, _, style = kind.partition(".")
    style = style or "default"
    if family not in _CHATS or style not in _PAIR_STYLES:
        fix = "It reads the types under chat_template, chatml, llama3 and bradley_terry, and a type with formats."
        raise entry.cannot_train("type", f"pairs of type {kind}", fix)
    _refuse_unusual_turns(draft, entry)
    renamed = _renamed_pair_columns(entry)
    prompt = _prompt_column(draft, family, style, source)
    columns = {}
    if prompt and draft.objective == "dpo":
        columns["prompt"] = prompt
    exact = {"format": "chat", "columns": columns | renamed}
    if renamed:
        return RowFormat(exact)
    return RowFormat(exact, shared={"format": "chat"})


def _renamed_pair_columns(entry: Config) -> dict[str, str]:
    renamed = {}
    for role, key in _PAIR_COLUMN_KEYS.items():
        column = entry.text(key, role)
        if column != role:
            renamed[role] = column
    return renamed


def _prompt_column(draft: Draft, family: str, style: str, source: Source) -> str | None:
    """Returns the column that a type of pairs takes its prompt from, where that is known."""
    if style != "default" or family not in ("chatml", "llama3"):
        return _PAIR_STYLES[style]
    present = draft.data.columns(source) or []
    for column in _USUAL_PROMPTS:
        if column in present:
            return column
    return None


def _custom_pair_format(custom: Config) -> RowFormat:
    cells = {}  # A format string may name a field by its column or by its role.
    for role in ("prompt", "chosen", "rejected", "system"):
        column = custom.text(f"field_{role}", role)
        cells[column] = cell(column)
        cells[role] = cell(column)
    template = {}
    for role in ("prompt", "chosen", "rejected"):
        template[role] = _format_as_jinja(custom, f"{role}_format", "{" + role + "}", cells)
    return RowFormat({"template": template})


def _format_as_jinja(config: Config, key: str, default: str, fields: dict[str, str]) -> str:
    """Translates the Python format string at `key`. `fields` has the Jinja for each field that it may name."""
    jinja = ""
    try:
        for text, field, _, _ in string.Formatter().parse(config.text(key, default)):
            jinja += _literal(text)
            if field is not None:
                jinja += fields[field]
    except (KeyError, ValueError):
        known = ", ".join("{" + name + "}" for name in fields)
        raise config.error(key, f"may name only {known}. Double any other brace.") from None
    return jinja


def _literal(text: str) -> str:
    """Returns Jinja that gives this text as it is."""
    if "{" in text:
        return f"{{{{ {text!r} }}}}"
    return text
