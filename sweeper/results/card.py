"""The model card of an export. It may be published, so it names local files without their folders."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.data.chat.facts import QUESTION
from sweeper.results import data_warnings, held_out
from sweeper.results import verdict as verdicts
from sweeper.results.snippet import Usage, snippet
from sweeper.spec.loading.document import to_yaml
from sweeper.spec.settings import HubSource
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import VariantRecord
from sweeper.store.views import Trial
from sweeper.wording import score_text

_SYSTEM_STAND_IN = "The system prompt of the training rows"


@dataclass(frozen=True)
class Merged:
    scores: dict[str, float]
    base: str  # original or dequantised
    dtype: str
    widened_because: str | None  # why `dtype` is not the study's
    answers: list[str]


@dataclass(frozen=True)
class Card:
    variant: VariantRecord  # the trial's
    trial: Trial
    scores: dict[str, Any]  # of the trial's weights, on the eval set
    verdict: dict[str, Any] | None  # if the trial is the winner
    merged: Merged | None
    usage: Usage


def model_card(card: Card) -> str:
    sections = [_header, _introduction, _test_scores, _eval_scores, _verdict, _data_warnings, _use, _advice, _recipe]
    return "\n\n".join(text for section in sections if (text := section(card))) + "\n"


def shared_card(card: Card) -> str:
    """The card to upload. A system prompt that came from the rows, and not from the spec, gives way to a stand-in."""
    messages = _without_row_text(card.usage.messages, card.variant.spec.built_in()[1].system or "")
    return model_card(replace(card, usage=replace(card.usage, messages=messages)))


def _without_row_text(value: Any, given_system: str) -> Any:
    """A template without a system role has that prompt before the question, and some take their text in parts."""
    if isinstance(value, list):
        return [_without_row_text(item, given_system) for item in value]
    if isinstance(value, dict):
        texts = {name: _without_row_text(value[name], given_system) for name in ("content", "text") if name in value}
        return value | texts
    system = (value or "").removesuffix(QUESTION).strip()
    if system in ("", given_system.strip()):
        return value
    return value.replace(system, _SYSTEM_STAND_IN, 1)


def _header(card: Card) -> str:
    spec = card.variant.spec
    header: dict[str, Any] = {
        "library_name": "peft" if card.usage.is_adapter else "transformers",
        "tags": ["sweeper", spec.train.method],
    }
    if card.usage.head:
        header["pipeline_tag"] = "text-classification"
    if not (base := spec.built_in()[0].name).startswith("/"):
        header["base_model"] = base
    return f"---\n{to_yaml(header)}---"


def _introduction(card: Card) -> str:
    model, data = card.variant.spec.built_in()
    if card.merged:
        kind = f"A LoRA adapter merged into the {card.merged.base} weights of"
    elif card.usage.is_adapter:
        kind = "A LoRA adapter for"
    else:
        kind = "A full fine-tune of"
    sources = [
        _without_folders(source.hub) if isinstance(source, HubSource) else Path(source).name
        for source in data.sources("train")
    ]
    return (
        f"# {_text(card.variant.study.name)}\n\n{kind} {_text(_without_folders(model.name))}, trained on "
        f"{_text(', '.join(sources))}. It is trial {card.trial.number} of a sweeper study."
    )


def _test_scores(card: Card) -> str:
    test = held_out.fields_of(card.variant.study, card.trial.number)
    if test is None:
        return ""
    titles = [held_out.heading(test), "its adapter before merging" if card.merged else "this model", "untuned"]
    rows = [
        [name, score_text(score), score_text(test["baseline"].get(name))] for name, score in test["metrics"].items()
    ]
    return "\n\n".join([_table(titles, rows), *held_out.gain_lines(card.variant.spec, test)])


def _eval_scores(card: Card) -> str:
    columns: dict[str, dict[str, Any]] = {"this model": card.scores, "untuned": card.variant.baseline or {}}
    if card.merged:
        columns |= {"this model": card.merged.scores, "its adapter before merging": card.scores}
    rows = [[name, *(score_text(scores.get(name)) for scores in columns.values())] for name in card.scores]
    return _table(["On the eval set, which was used for choosing", *columns], rows)


def _verdict(card: Card) -> str:
    if card.verdict is None:
        return ""
    lines = verdicts.sentences(card.variant.spec, card.verdict | {"variants": []}, card.trial.eval_loss)
    if not lines:
        return ""
    listed = "\n".join(f"- {line}" for line in lines)
    return f"On that eval set, of trial {card.trial.number} as it was trained:\n\n{listed}"


def _data_warnings(card: Card) -> str:
    """The local card may be uploaded by hand, so it too has them only in the form that may be published."""
    listed = "\n".join(f"- {_text(line)}" for line in data_warnings.public_lines(card.variant))
    return f"## Warnings about the data\n\n{listed}" if listed else ""


def _use(card: Card) -> str:
    spec = card.variant.spec
    if card.merged:
        spec = spec.with_settings({"model.dtype": card.merged.dtype})
    return f"## Use\n\n```python\n{snippet(spec, card.usage)}\n```"


def _advice(card: Card) -> str:
    """What whoever loads the model must do."""
    usage = card.usage
    quantization = card.variant.spec.built_in()[0].quantization
    lines = []
    if card.merged and card.merged.widened_because:
        lines.append(
            f"The weights are in fp32, since {card.merged.widened_because}. Serve them in fp32: vLLM rounds them "
            "to 16 bits unless it is given `--dtype float32`."
        )
    if usage.is_adapter and quantization != "none":
        lines.append(f"The scores above hold with the base model in {quantization}, as it is loaded here.")
    if usage.is_adapter and usage.messages is not None and usage.has_new_template:
        lines.append("Give a server this folder's `chat_template.jinja`. It would otherwise use the base model's.")
    if usage.head and usage.head["pad_id"] is None:
        lines.append("Score one text at a time. Its only pad token also ends a text, so a batch would be misread.")
    if usage.messages is None and not usage.head:
        lines.append("Write the question as the training rows have it, up to its last space or line break.")
    if usage.systems_vary:
        lines.append("Some training rows had a system prompt of their own. Put one like it first in `messages`.")
    if usage.has_tools:
        lines.append("It was trained with tools. Pass their definitions to `apply_chat_template` as `tools`.")
    return "\n\n".join(lines)


def _recipe(card: Card) -> str:
    model, data = card.variant.spec.built_in()
    settings = TrialSettings.of(card.variant.spec, card.trial.params).train.in_effect()
    settings |= {"quantization": model.quantization, "dtype": model.dtype, "max_length": data.max_length}
    optional = {
        "adapter": _without_folders(model.adapter or ""),
        "template": data.template,
        "system": data.system,
        "chat_template_args": model.chat_template_args,
    }
    settings |= {name: value for name, value in optional.items() if value}
    rows = [[name, _text(json.dumps(value, ensure_ascii=False))] for name, value in settings.items()]
    return f"## Recipe\n\n{_table(['Setting', 'Value'], rows)}"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    lines.insert(1, "|" + "---|" * len(titles))
    return "\n".join(lines)


def _without_folders(name: str) -> str:
    """A Hub id stays whole."""
    return Path(name).name if name.startswith(("/", ".", "~")) else name


def _text(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#!&])", r"\\\1", " ".join(text.split()))
