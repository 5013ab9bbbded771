"""An entry of Axolotl's `datasets`: its `type` says how a row becomes a prompt and an answer."""

import string

from sweeper.importers import datasets, sources
from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion, Source
from sweeper.importers.datasets import Dataset, Layout, cell, if_filled

_HARMLESS = r"ds_type|trust_remote_code|preprocess_shards|chat_template(_jinja)?|train_on_split"
_NEUTRAL = {
    "roles_to_train": ["assistant"], "train_on_eos": "turn", "train_on_eot": "turn", "drop_system_message": False,
    "field_thinking": "reasoning_content",
}  # fmt: skip
_CHATS = ("chat_template", "sharegpt", "chatml", "llama3", "bradley_terry", "orpo")
# What may follow the dot in a type of pairs, and the prompt's column where the type fixes one.
_PAIR_TYPES = {"default": "messages", "icr": "input", "intel": "question", "prompt_pairs": "prompt"}
_PAIR_TYPES |= dict.fromkeys(("argilla", "argilla_chat", "ultra", "chat_template"), "")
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
    return isinstance(kind := entry.raw("type"), str) and kind.partition(".")[0] in _CHATS


def read(out: Conversion, entry: Config, is_eval: bool) -> Dataset:
    # Axolotl's loader for DPO and ORPO takes the train split of a test dataset too.
    usual_split = "test" if is_eval and out.objective in ("sft", "reward") else "train"
    places = sources.loaded(out, entry, "path", entry.text("name"), entry.text("split", usual_split), is_eval)
    layout = _answers(out, entry) if out.objective == "sft" else _pairs(out, entry, places[0])
    out.lose_the_rest(entry, _HARMLESS, _NEUTRAL)
    return Dataset(entry, "path", places, layout)


def _answers(out: Conversion, entry: Config) -> Layout:
    if isinstance(entry.raw("type"), dict):
        return _own_prompt(out, entry.section("type"))
    kind = entry.text("type")
    if kind == "alpaca":
        exact = {"columns": {"completion": "output"}, "template": {"prompt": _ALPACA}}
        return Layout(exact, {}, "its prompts lack Alpaca's opening sentences.")
    if kind == "completion":
        column = entry.text("field", "text")
        split = {"columns": {"text": column}, "too_long": "split"}
        return Layout(split, {} if column == "text" else None, "its long texts are not split.")
    if kind in ("chat_template", "sharegpt"):
        _refuse_unusual_turns(out, entry)
        columns = {"messages": entry.text("field_messages", "messages" if kind == "chat_template" else "conversations")}
        columns |= {"tools": tools} if (tools := entry.text("field_tools", "tools")) != "tools" else {}
        is_usual = columns in ({"messages": "messages"}, {"messages": "conversations"})
        return Layout({"columns": columns}, {} if is_usual else None)
    what = f"rows of type {kind}" if kind else "rows that are already tokens"
    raise entry.cannot_train("type", what, "It reads alpaca, chat_template, completion, and a type with a format.")


def _refuse_unusual_turns(out: Conversion, entry: Config) -> None:
    keys, roles = entry.section("message_property_mappings"), entry.section("roles")
    for kind in ("role", "content"):
        datasets.refuse_unusual_word(keys, kind, kind)
        datasets.refuse_unusual_word(entry, f"message_field_{kind}", kind)
    for kind in ("user", "assistant", "system", "tool"):
        datasets.refuse_unusual_word(roles, kind, kind)
    for section in (keys, roles):
        out.lose_the_rest(section)


def _own_prompt(out: Conversion, own: Config) -> Layout:
    columns = {role: own.text(f"field_{role}", role) for role in ("instruction", "input", "output", "system")}
    cells = {role: cell(columns[role]) for role in ("instruction", "input")}
    prompt = _jinja(own, "format", "{instruction} {input} ", cells)
    bare = _jinja(own, "no_input_format", "{instruction} ", cells)
    if own.has("format") and not own.has("no_input_format"):
        out.assumed.append(
            f"{own.label('format')} has no no_input_format beside it, so as in Axolotl, a row without an input has "
            "its bare instruction for a prompt."
        )
    if bare != prompt:
        prompt = if_filled(columns["input"], prompt, bare)
    own_system, usual = (
        _jinja(own, "system_format", "{system}", {"system": text}) if text else ""
        for text in (cell(columns["system"]), _literal(own.text("system_prompt")))
    )
    out.lose_the_rest(own)
    system = if_filled(columns["system"], own_system)
    if usual:  # Only a row without the column gets it, and not one whose cell is empty.
        system += f"{{% if {columns['system']!r} not in row %}}{usual}{{% endif %}}"
    prompt = system + prompt
    return Layout({"columns": {"completion": columns["output"]}, "template": {"prompt": prompt}})


def _pairs(out: Conversion, entry: Config, source: Source) -> Layout:
    if isinstance(entry.raw("type"), dict):
        return _own_pair(out, entry.section("type"))
    if (kind := entry.text("type")) == "user_defined.default":
        return _own_pair(out, entry)
    if not kind:
        return Layout()
    variant = kind.partition(".")[2] or "default"
    if not is_chat(entry) or variant not in _PAIR_TYPES:
        mend = "It reads the types under chat_template, chatml, llama3 and bradley_terry, and a type with formats."
        raise entry.cannot_train("type", f"pairs of type {kind}", mend)
    _refuse_unusual_turns(out, entry)
    keys = {"prompt": "field_messages", "chosen": "field_chosen", "rejected": "field_rejected"}
    columns = {role: entry.text(key) for role, key in keys.items() if entry.text(key, role) != role}
    prompt = _PAIR_TYPES[variant]
    if variant == "default" and kind.partition(".")[0] in ("chatml", "llama3"):
        present = out.given.columns_of(source) or []
        prompt = next((name for name in _USUAL_PROMPTS if name in present), "")
    fixed = {"prompt": prompt} if prompt and out.objective == "dpo" else {}
    return Layout({"format": "chat", "columns": fixed | columns}, None if columns else {"format": "chat"})


def _own_pair(out: Conversion, own: Config) -> Layout:
    columns = {role: own.text(f"field_{role}", role) for role in ("prompt", "chosen", "rejected", "system")}
    cells = {name: cell(column) for role, column in columns.items() for name in (column, role)}
    template = {role: _jinja(own, f"{role}_format", f"{{{role}}}", cells) for role in ("prompt", "chosen", "rejected")}
    if own.key[-1] == "type":
        out.lose_the_rest(own)
    return Layout({"template": template})


def _jinja(config: Config, name: str, default: str, fields: dict[str, str]) -> str:
    """From a Python format string."""
    try:
        parts = list(string.Formatter().parse(config.text(name, default)))
        return "".join(_literal(text) + ("" if field is None else fields[field]) for text, field, _, _ in parts)
    except (KeyError, ValueError):
        known = ", ".join(f"{{{field}}}" for field in fields)
        raise config.error(name, f"may name only {known}. Double any other brace.") from None


def _literal(text: str) -> str:
    return f"{{{{ {text!r} }}}}" if "{" in text else text
