"""The model card of an export."""

import json
import re
from pathlib import Path
from typing import Any

from sweeper.results import verdict as verdicts
from sweeper.spec.document import to_yaml
from sweeper.spec.settings import LORA_SETTINGS, HubSource
from sweeper.store.records import StudyRecord
from sweeper.store.views import Trial
from sweeper.wording import score_text


def model_card(
    study: StudyRecord, trial: Trial, verdict: dict[str, Any] | None, merged: dict[str, float] | None
) -> str:
    """It may be published, so it names local files without their folders."""
    spec = study.spec
    model, data = spec.built_in()
    is_adapter, is_local = spec.train.method == "lora" and merged is None, model.name.startswith("/")
    base = Path(model.name).name if is_local else model.name
    source = data.train.hub if isinstance(data.train, HubSource) else Path(data.train).name
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["sweeper", spec.train.method]}
    kind = "A LoRA adapter for" if is_adapter else "A LoRA adapter merged into" if merged else "A full fine-tune of"
    scores = {"eval_loss": trial.eval_loss, "perplexity": trial.perplexity, **trial.metrics}
    columns: dict[str, Any] = {"untuned": study.baseline or {}, "tuned": scores}
    if merged:
        columns["merged"] = merged
    train = spec.train_with(trial.params).model_dump(exclude=set(LORA_SETTINGS if spec.train.method == "full" else ()))
    settings = train | {"quantization": model.quantization, "dtype": model.dtype, "max_length": data.max_length}
    lines = [
        f"---\n{to_yaml(header | ({} if is_local else {'base_model': base}))}---\n",
        f"# {_text(study.name)}\n",
        f"{kind} {_text(base)}, trained on {_text(source)}. It is trial {trial.number} of a sweeper study.\n",
        f"| On the eval set | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}",
        *(f"| {name} | {' | '.join(score_text(own.get(name)) for own in columns.values())} |" for name in scores),
        "",
        *(f"- {line}" for line in (verdicts.sentences(study, verdict, trial.eval_loss) if verdict else ())),
        "\n## Recipe\n\n| Setting | Value |\n|---|---|",
        *(f"| {name} | {_text(json.dumps(value, ensure_ascii=False))} |" for name, value in settings.items()),
        "\n## Use\n",
        "Load this folder with "
        + ("`peft.AutoPeftModel.from_pretrained`" if is_adapter else "the transformers class of its base model")
        + ", and its tokenizer with `AutoTokenizer`. Write prompts as they were in training.",
    ]
    if is_adapter and model.quantization != "none":
        lines.append(f"The scores above hold with the base model in {model.quantization}.")
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#!&])", r"\\\1", " ".join(text.split()))
