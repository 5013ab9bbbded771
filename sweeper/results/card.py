"""The model card of an export."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.results import verdict as verdicts
from sweeper.results.snippet import Usage, snippet
from sweeper.spec.loading.document import to_yaml
from sweeper.spec.settings import HubSource
from sweeper.spec.trial import TrialSettings
from sweeper.store.records import StudyRecord
from sweeper.store.views import Trial
from sweeper.wording import score_text


@dataclass(frozen=True)
class Merged:
    scores: dict[str, float]
    base: str  # original or dequantised
    answers: list[str]


def model_card(
    study: StudyRecord,
    trial: Trial,
    scores: dict[str, Any],
    verdict: dict[str, Any] | None,
    merged: Merged | None,
    usage: Usage,
    chat: dict[str, Any],
) -> str:
    """It may be published, so it names local files without their folders."""
    spec = study.spec
    model, data = spec.built_in()
    is_local = model.name.startswith("/")
    base = Path(model.name).name if is_local else model.name
    sources = (each.hub if isinstance(each, HubSource) else Path(each).name for each in data.sources("train"))
    trained_on = _text(", ".join(sources))
    header = {"library_name": "peft" if usage.is_adapter else "transformers", "tags": ["sweeper", spec.train.method]}
    header |= {"pipeline_tag": "text-classification"} if usage.head else {}
    kind = "A LoRA adapter for" if usage.is_adapter else "A full fine-tune of"
    columns: dict[str, Any] = {"this model": scores, "untuned": study.baseline or {}}
    if merged:
        kind = f"A LoRA adapter merged into the {merged.base} weights of"
        columns |= {"this model": merged.scores, "its adapter before merging": scores}
    train = TrialSettings.of(spec, trial.params).train.in_effect()
    settings = train | {"quantization": model.quantization, "dtype": model.dtype, "max_length": data.max_length}
    adapter = model.adapter and (Path(model.adapter).name if model.adapter.startswith("/") else model.adapter)
    shaping = {
        "adapter": adapter,
        "template": data.template,
        "system": data.system,
        "chat_template_args": model.chat_template_args,
    }
    settings |= {name: value for name, value in shaping.items() if value}
    judged = verdicts.sentences(study, verdict | {"variants": []}, trial.eval_loss) if verdict else []
    lines = [
        f"---\n{to_yaml(header | ({} if is_local else {'base_model': base}))}---\n",
        f"# {_text(study.name)}\n",
        f"{kind} {_text(base)}, trained on {trained_on}. It is trial {trial.number} of a sweeper study.\n",
        f"| On the eval set | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}",
        *(f"| {name} | {' | '.join(score_text(own.get(name)) for own in columns.values())} |" for name in scores),
        *[f"\nIn the study, of trial {trial.number} as it was trained:\n"] * bool(judged),
        *(f"- {line}" for line in judged),
        f"\n## Use\n\n```python\n{snippet(spec, usage)}\n```",
    ]
    if usage.is_adapter and model.quantization != "none":
        lines.append(f"\nThe scores above hold with the base model in {model.quantization}, as it is loaded here.")
    if usage.head and usage.head["pad_id"] is None:
        lines.append("\nScore one text at a time. Its only pad token also ends a text, so a batch would be misread.")
    if usage.messages is None and not usage.head:
        lines.append("\nWrite the question as the training rows have it, up to its last space or line break.")
    if chat.get("systems_vary"):
        lines.append("\nSome training rows had a system prompt of their own. Put one like it first in `messages`.")
    if chat.get("has_tools"):
        lines.append("\nIt was trained with tools. Pass their definitions to `apply_chat_template` as `tools`.")
    lines.append("\n## Recipe\n\n| Setting | Value |\n|---|---|")
    lines += (f"| {name} | {_text(json.dumps(value, ensure_ascii=False))} |" for name, value in settings.items())
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#!&])", r"\\\1", " ".join(text.split()))
