"""Writes the model card of an export. It may be published, so it names local files without their folders."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper.exporting.card import llama_cpp, scores
from sweeper.exporting.card.markdown import escaped, table
from sweeper.exporting.card.snippet import snippet
from sweeper.exporting.choice import Choice
from sweeper.exporting.interface import Exported, Merged
from sweeper.exporting.usage import Usage
from sweeper.results import data_warnings
from sweeper.results.sentences import sentences
from sweeper.results.verdict import Verdict
from sweeper.spec.loading.document import to_yaml
from sweeper.spec.settings import HubSource
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import VariantRecord
from sweeper.store.views import Trial


@dataclass(frozen=True)
class Card:
    choice: Choice
    verdict: Verdict | None  # if the trial is the winner
    exported: Exported

    @property
    def variant(self) -> VariantRecord:
        return self.choice.variant

    @property
    def trial(self) -> Trial:
        return self.choice.trial

    @property
    def usage(self) -> Usage:
        return self.exported.usage

    @property
    def merged(self) -> Merged | None:
        return self.exported.merged


def model_card(card: Card) -> str:
    """Returns the card in Markdown. A section with nothing to say is left out."""
    sections = [
        _header(card),
        _introduction(card),
        *scores.sections(card.choice, card.exported),
        _verdict(card),
        _data_warnings(card),
        *_use(card),
        *_advice_on_asking(card.usage),
        _recipe(card),
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def shared_card(card: Card) -> str:
    """Returns the card to upload."""
    _, data = card.variant.spec.built_in()
    exported = replace(card.exported, usage=card.usage.without_row_text(data.system))
    return model_card(replace(card, exported=exported))


def _header(card: Card) -> str:
    spec = card.variant.spec
    model, _ = spec.built_in()
    header: dict[str, Any] = {"library_name": card.exported.library, "tags": ["sweeper", spec.train.method]}
    if card.usage.head:
        header["pipeline_tag"] = "text-classification"
    if not model.name.startswith("/"):
        header["base_model"] = model.name
    return f"---\n{to_yaml(header)}---"


def _introduction(card: Card) -> str:
    model, data = card.variant.spec.built_in()
    title = escaped(card.variant.study.name)
    base = escaped(_without_folders(model.name))
    sources = escaped(", ".join(map(_source_name, data.sources("train"))))
    origin = f"It is trial {card.trial.number} of a sweeper study."
    if final := card.choice.final:
        examples = final.tokens.read_summary().train.examples
        origin = (
            f"It has the recipe of trial {card.trial.number} of a sweeper study, trained once more on all "
            f"{examples:,} examples outside the test set, those of the eval set too."
        )
    return f"# {title}\n\n{card.exported.description} {base}, trained on {sources}. {origin}"


def _source_name(source: str | HubSource) -> str:
    if isinstance(source, HubSource):
        return _without_folders(source.hub)
    return Path(source).name


def _verdict(card: Card) -> str:
    if card.verdict is None:
        return ""
    lines = sentences(card.variant.spec, card.verdict, card.trial.eval_loss, with_variants=False)
    if not lines:
        return ""
    listed = "\n".join(f"- {line}" for line in lines)
    return f"On that eval set, of trial {card.trial.number} as it was trained:\n\n{listed}"


def _data_warnings(card: Card) -> str:
    """Lists them only in the form that may be published, since the local card may be uploaded by hand."""
    listed = "\n".join(f"- {escaped(line)}" for line in data_warnings.public_lines(card.variant))
    if not listed:
        return ""
    return f"## Warnings about the data\n\n{listed}"


def _use(card: Card) -> list[str]:
    spec = card.variant.spec
    if served := card.exported.served:
        return ["## Use", *llama_cpp.use(spec, card.usage, served)]
    if card.merged:
        spec = spec.with_settings({"model.dtype": card.merged.dtype})
    return ["## Use", f"```python\n{snippet(spec, card.usage)}\n```", *_advice_on_loading(card)]


def _advice_on_loading(card: Card) -> list[str]:
    """Returns a paragraph for each thing that whoever loads the model must do."""
    usage = card.usage
    model, _ = card.variant.spec.built_in()
    lines = []
    if card.merged and card.merged.widened_because:
        lines.append(
            f"The weights are in fp32, since {card.merged.widened_because}. Serve them in fp32: vLLM rounds them "
            "to 16 bits unless it is given `--dtype float32`."
        )
    if usage.is_adapter and model.quantization != "none":
        lines.append(f"The scores above hold with the base model in {model.quantization}, as it is loaded here.")
    if usage.is_adapter and usage.chat and usage.has_new_template:
        lines.append("Give a server this folder's `chat_template.jinja`. It would otherwise use the base model's.")
    return lines


def _advice_on_asking(usage: Usage) -> list[str]:
    """Returns a paragraph for each thing that whoever asks the model must do."""
    lines = []
    if usage.head and usage.head.pad_id is None:
        lines.append("Score one text at a time. Its only pad token also ends a text, so a batch would be misread.")
    if not usage.chat and not usage.head:
        lines.append("Write the question as the training rows have it, up to its last space or line break.")
    if usage.chat and usage.chat.systems_vary:
        lines.append("Some training rows had a system prompt of their own. Put one like it first in `messages`.")
    if usage.chat and usage.chat.has_tools:
        lines.append("It was trained with tools. Pass their definitions as `tools`, beside the messages.")
    return lines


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
    rows = [[name, escaped(json.dumps(value, ensure_ascii=False))] for name, value in settings.items()]
    return f"## Recipe\n\n{table(['Setting', 'Value'], rows)}"


def _without_folders(name: str) -> str:
    """Returns the last part of a path. A Hub id stays whole."""
    if name.startswith(("/", ".", "~")):
        return Path(name).name
    return name
