"""Decides what W&B may see of a hyperparameter's value: no prompt, no template and no local path."""

import hashlib
import json
import re
from typing import Any

from sweeper.errors import redact
from sweeper.spec.settings import Train
from sweeper.spec.space import OneOf
from sweeper.store.records import StudyRecord, TrialRecord

# Their text goes into the prompts, so even a single word of it stays here.
_PROMPT_SETTINGS = ("data.system", "data.template", "model.chat_template_args", "model.added_tokens")
_HUB_SETTINGS = ("model.name", "model.adapter")
_WORD = re.compile(r"[\w.*+,=-]{1,80}", re.ASCII)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)  # a folder's path is absolute by now


def public_params(study: StudyRecord, trial: TrialRecord) -> dict[str, Any]:
    """Returns the trial's searched values, with a digest in place of each private one."""
    spec = study.spec
    built_in = spec.kind.knows_training
    public = {}
    for name, value in trial.params.items():
        is_label = isinstance(spec.search.get(name), OneOf) and "/" not in str(value)
        is_hub_id = name in _HUB_SETTINGS and _HUB_ID.fullmatch(str(value))
        if is_label or (built_in and (name in Train.model_fields or is_hub_id)):
            public[name] = value
        else:
            public[name] = _public(value, salt=study.uid, keep_words=not name.startswith(_PROMPT_SETTINGS))
    return public


def _public(value: Any, salt: str, keep_words: bool) -> Any:
    if isinstance(value, list):
        return [_public(item, salt, keep_words) for item in value]
    if isinstance(value, dict):
        return {_public(key, salt, keep_words=True): _public(item, salt, keep_words) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if keep_words and _is_word(value):
        return value
    return _stand_in(value, salt, keep_words)


def _stand_in(text: str, salt: str, keep_words: bool) -> str:
    """Returns a digest, after the last part of a path where that may be shown."""
    # The digest keeps choices apart in the panels. The study's uid is never sent, so a guess cannot be checked.
    digest = hashlib.sha256(json.dumps([salt, text]).encode()).hexdigest()[:6]
    is_path = text.startswith(("/", "./", "../", "~/")) or len(text.split()) == 1
    last_part = text.rstrip("/").rpartition("/")[2]
    if keep_words and is_path and _is_word(last_part):
        return f"{last_part}#{digest}"
    return f"text#{digest}"


def _is_word(text: str) -> bool:
    return _WORD.fullmatch(text) is not None and redact(text) == text
