"""Carries over the model and its adapters, as far as the tools agree: all build on transformers and PEFT."""

import re
from typing import Annotated

from pydantic import Field

from sweeper.importers.config import Config, Share
from sweeper.importers.draft import Draft
from sweeper.importers.shared.sources import HUB_ID, note_missing
from sweeper.spec.settings import Train
from sweeper.spec.values import Whole

_Seed = Annotated[Whole, Field(ge=0, lt=2**32)]
# The tools' names for the chat templates that sweeper has by name.
_TEMPLATES = {name: name for name in ("chatml", "llama3", "gemma", "gemma3", "qwen3", "cohere")}
_TEMPLATES |= {"qwen": "qwen2_5", "qwen_25": "qwen2_5", "phi": "phi3", "phi_3": "phi3", "phi_35": "phi3_5"}


def carry_model(draft: Draft, config: Config, name_key: str, revision_key: str) -> None:
    """Sets the model's name and revision, whether its code is trusted, and the seed."""
    written = config.required(name_key, "the model's Hub id or folder")
    draft.set("model.name", _folder_or_hub_id(draft, config, name_key, written))
    revision = config.text(revision_key)
    if revision != "main":
        draft.set("model.revision", revision)
    draft.set_if_on("model.trust_remote_code", config.switch("trust_remote_code"))
    draft.set("seed", config.get("seed", _Seed, 42))


def carry_earlier_adapter(draft: Draft, config: Config, key: str, written: str, is_frozen: bool) -> None:
    """Sets the adapter that training starts from. `is_frozen` says whether the tool left it untrained too."""
    draft.set("model.adapter", _folder_or_hub_id(draft, config, key, written))
    if not is_frozen and draft.settings["train.method"] == "lora":
        draft.lose(config, key, "this adapter is not trained further: it stays frozen beside a new one.")


def _folder_or_hub_id(draft: Draft, config: Config, key: str, written: str) -> str:
    if "://" in written:
        raise config.error(key, "is a URL. Download it, and give the folder.")
    folder = config.path(written)
    if not folder.is_dir():
        if HUB_ID.fullmatch(written):
            return written
        note_missing(draft, config, key, folder)
    return str(folder)


def carry_quantization(draft: Draft, config: Config, key: str, kind: str, double_quant: bool = True) -> None:
    if kind not in ("none", "int8", "nf4", "fp4"):
        raise config.cannot_train(key, f"quantisation as {kind}", "Use nf4 or fp4.")
    if kind != "none" and draft.settings["train.method"] == "full":
        raise config.cannot_train(key, "full tuning of quantised weights", "Remove it, or train adapters.")
    draft.set("model.quantization", kind)
    if kind in ("nf4", "fp4"):
        draft.set("model.double_quant", double_quant)


def carry_named_template(draft: Draft, config: Config, key: str, written: str) -> None:
    """Sets the chat template that the tool knows by the name `written`, if sweeper has it."""
    ours = _TEMPLATES.get(written)
    if ours is None:
        why = f"sweeper has no template {written}, and uses the model's own. See model.chat_template."
        draft.lose(config, key, why)
        return
    draft.set("model.chat_template", ours)
    draft.assume(f"{config.label(key)}: {written} is taken to be sweeper's chat template {ours}.")


def carry_template_file(draft: Draft, config: Config, key: str, written: str) -> None:
    path = config.path(written)
    if not path.is_file():
        raise config.error(key, f"names {path}, which is not here. Run this in the folder where you train.")
    draft.set("model.chat_template", str(path))


def carry_target_modules(draft: Draft, config: Config, key: str, targets: str | list[str]) -> None:
    if not targets:
        targets = ["q_proj", "v_proj"]
        draft.assume(
            f"{config.label(key)} is not set, so it is PEFT's choice for Llama, Mistral, Qwen and Gemma: "
            "q_proj and v_proj."
        )
    elif isinstance(targets, list) and len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]):
        targets = targets[0]  # It is all-linear, or a regular expression.
    try:
        Train(target_modules=targets)
    except ValueError:
        raise config.error(key, "must be a list of layers' names, or a regular expression.") from None
    draft.set("train.target_modules", targets)


def carry_dropout(draft: Draft, config: Config, default: float, is_turned_off: bool) -> None:
    """Sets the adapters' dropout as it really was.

    Trainers for pairs turn off every dropout layer once the adapters are in place, and so the adapters' too.
    """
    dropout = config.get("lora_dropout", Share, default)
    if dropout and is_turned_off:
        draft.set("train.lora_dropout", 0.0, f"the config's trainer turns off its {dropout:g} for pairs")
        draft.assume(f"lora_dropout was 0, not {dropout:g}: the {draft.objective} trainer turns all dropout off.")
    else:
        draft.set("train.lora_dropout", dropout)
