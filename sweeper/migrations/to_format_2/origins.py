"""What a folder of tokens was made from.

Earlier releases kept only a digest of it, so it cannot be read back: it can only be recognised, once a run brings the
spec and the files. They may have moved since.
"""

import contextlib
import dataclasses
import hashlib
import json
from typing import TYPE_CHECKING, Any

from sweeper.errors import InputError
from sweeper.spec.settings import SPLITS, Data, Spec

if TYPE_CHECKING:
    from sweeper.data.fingerprints import Inputs
    from sweeper.data.prepared import Prepared

# The settings that shaped the tokens, with their defaults, in the order in which they were digested.
_MODEL: dict[str, Any] = {"pad_token": None, "added_tokens": [], "chat_template": None, "chat_template_args": {}}
_DATA: dict[str, Any] = {
    "train": None,
    "eval": 0.1,
    "test": None,
    "format": "auto",
    "columns": {},
    "template": None,
    "system": None,
    "encoding": "auto",
    "loss_on": "auto",
    "add_special_tokens": "auto",
    "max_length": 1024,
    "max_prompt_length": None,
    "max_completion_length": None,
    "too_long": "truncate",
    "overlap": "keep",
    "max_train_examples": None,
    "max_eval_examples": None,
}
_SINCE_FORMAT_1 = {"chat_template_args", "system", "encoding", "overlap"}
_UNKNOWN_TEST = "unknown"  # equal to no digest, so the test set is read again


def recover_origin(own: "Prepared", inputs: "Inputs", stored: Spec) -> None:
    """Writes the origin of `own`, if an earlier release made it from these inputs. `stored` is the study's spec."""
    if own.origin() is not None:
        return
    origin = inputs.origin()
    if own.path.name == f"loss-{_folder_name_1b(inputs)}":
        own.save_origin(origin)
        return
    is_same_test = _compare_1b(own, inputs) if (own.path / "origin.json").exists() else _compare_1(own, inputs, stored)
    if is_same_test is not None:
        own.save_origin(origin if is_same_test else dataclasses.replace(origin, test=_UNKNOWN_TEST))


def _compare_1b(own: "Prepared", inputs: "Inputs") -> bool | None:
    """None if the train and eval inputs differ. Else whether the test set is the same too."""
    try:
        noted = json.loads((own.path / "origin.json").read_bytes())
    except ValueError:
        return None
    scores, test = _origin_1b(inputs)
    return noted["test"] == test if noted["scores"] == scores else None


def _origin_1b(inputs: "Inputs") -> tuple[str, str | None]:
    model = _changed(_old_model(inputs), _MODEL)
    data = _changed(_old_data(inputs), _DATA)
    for split in filter(inputs.data.sources, SPLITS):
        del data[split]
    parts = [inputs.seed, inputs.commit, model, data, inputs.content("train"), inputs.content("eval")]
    if inputs.task.name != "sft" or inputs.adapter:
        parts += [inputs.task.rows, inputs.task.has_head, inputs.adapter_digest]
    return _digest(parts), _digest(inputs.content("test")) if inputs.data.sources("test") else None


def _folder_name_1b(inputs: "Inputs") -> str:
    paths = [str(path) for split in SPLITS for path in inputs.files(split)]
    return _digest([2, *_origin_1b(inputs), _old_data(inputs), paths])


def _compare_1(own: "Prepared", inputs: "Inputs", stored: Spec) -> bool | None:
    """As `_compare_1b`. Format 1 left only the folder's name, which holds the data's paths of then."""
    from sweeper.data.fingerprints import Inputs

    model, data = _old_model(inputs), _old_data(inputs)
    uses_newer_settings = _SINCE_FORMAT_1 & {*_changed(model, _MODEL), *_changed(data, _DATA)}
    if inputs.task.name != "sft" or inputs.adapter or uses_newer_settings:
        return None
    then = stored.built_in()[1].model_dump() | own.summary_json().get("named_after", {})
    before = Inputs(stored.with_settings({"data": Data.model_validate(then)}), inputs.commit)
    for split in SPLITS:
        kinds = {type(getattr(each.data, split)) for each in (before, inputs)}
        if kinds == {str} or (split == "test" and float not in kinds):
            data[split] = _old_data(before)[split]
    sections = [{name: each[name] for name in each if name not in _SINCE_FORMAT_1} for each in (model, data)]
    settings = [1, inputs.seed, inputs.commit, *sections]
    for tested in (inputs, before):
        with contextlib.suppress(InputError):  # the test file of then may be gone
            files = inputs.hashes("train") + inputs.hashes("eval") + tested.hashes("test")
            if _digest(settings, files) == own.path.name:
                is_local = bool(inputs.files("test"))
                return tested is inputs and (is_local or inputs.data.test == before.data.test)
    return None


def _old_model(inputs: "Inputs") -> dict[str, Any]:
    return {name: getattr(inputs.model, name) for name in _MODEL}


def _old_data(inputs: "Inputs") -> dict[str, Any]:
    settings = inputs.data.model_dump()
    if settings["format"] == "bare":
        settings["format"] = "auto"
    return {name: settings[name] for name in _DATA}


def _changed(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value != defaults[name]}


def _digest(settings: Any, more: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(settings).encode() + more).hexdigest()[:16]
