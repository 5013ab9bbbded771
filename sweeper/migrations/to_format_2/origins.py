"""Recovers what a folder of tokens was made from.

Earlier releases kept only a digest of it, so it cannot be read back: it can only be recognised, once a run brings the
spec and the files. They may have moved since.
"""

import dataclasses
import enum
import hashlib
import json
from typing import TYPE_CHECKING, Any

from sweeper.errors import InputError
from sweeper.spec.objectives import MULTILABEL, REGRESSION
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


class _Match(enum.Enum):
    """Says how far a run's inputs are those that a folder of tokens was made from."""

    NONE = enum.auto()  # the train or eval inputs differ
    ALL_BUT_THE_TEST_SET = enum.auto()
    ALL = enum.auto()


def recover_origin(tokens: "Prepared", inputs: "Inputs", stored: Spec) -> None:
    """Writes the tokens' origin, if an earlier release made them from these inputs. `stored` is the study's spec."""
    if tokens.origin() is not None:
        return
    if not inputs.data.header or inputs.task in (MULTILABEL, REGRESSION):  # no earlier release had these
        return
    origin = inputs.origin()
    if tokens.path.name == f"loss-{_folder_name_1b(inputs)}":
        match = _Match.ALL
    elif (tokens.path / "origin.json").exists():
        match = _compare_1b(tokens, inputs)
    else:
        match = _compare_1(tokens, inputs, stored)
    if match is _Match.ALL:
        tokens.save_origin(origin)
    elif match is _Match.ALL_BUT_THE_TEST_SET:
        tokens.save_origin(dataclasses.replace(origin, test=_UNKNOWN_TEST))


def _compare_1b(tokens: "Prepared", inputs: "Inputs") -> _Match:
    """Compares the inputs with the two digests that format 1b noted."""
    try:
        noted = json.loads((tokens.path / "origin.json").read_bytes())
    except ValueError:
        return _Match.NONE
    scores, test = _origin_1b(inputs)
    if noted["scores"] != scores:
        return _Match.NONE
    if noted["test"] != test:
        return _Match.ALL_BUT_THE_TEST_SET
    return _Match.ALL


def _origin_1b(inputs: "Inputs") -> tuple[str, str | None]:
    """Returns the digest of all that shapes the scores, and that of the test set's own source."""
    model = _changed(_old_model(inputs), _MODEL)
    data = _changed(_old_data(inputs), _DATA)
    for split in filter(inputs.data.sources, SPLITS):
        del data[split]
    parts = [inputs.seed, inputs.commit, model, data, inputs.content("train"), inputs.content("eval")]
    if inputs.task.name != "sft" or inputs.adapter:
        parts += [inputs.task.rows, inputs.task.has_head, inputs.adapter_digest]
    test = None
    if inputs.data.sources("test"):
        test = _digest(inputs.content("test"))
    return _digest(parts), test


def _folder_name_1b(inputs: "Inputs") -> str:
    paths = [str(path) for split in SPLITS for path in inputs.files(split)]
    return _digest([2, *_origin_1b(inputs), _old_data(inputs), paths])


def _compare_1(tokens: "Prepared", inputs: "Inputs", stored: Spec) -> _Match:
    """Compares the inputs with the folder's name. Format 1 left nothing else, and it holds the data's paths of then."""
    from sweeper.data.fingerprints import Inputs

    if not _is_possible_in_format_1(inputs):
        return _Match.NONE
    data_then = stored.built_in()[1].model_dump() | tokens.summary_json().get("named_after", {})
    before = Inputs(stored.with_settings({"data": Data.model_validate(data_then)}), inputs.commit)
    settings = _settings_1(inputs, before)
    if _has_name_1(tokens, settings, inputs, test_of=inputs):
        is_local = bool(inputs.files("test"))
        if is_local or inputs.data.test == before.data.test:
            return _Match.ALL
        return _Match.ALL_BUT_THE_TEST_SET
    if _has_name_1(tokens, settings, inputs, test_of=before):
        return _Match.ALL_BUT_THE_TEST_SET
    return _Match.NONE


def _is_possible_in_format_1(inputs: "Inputs") -> bool:
    changed = _changed(_old_model(inputs), _MODEL) | _changed(_old_data(inputs), _DATA)
    return inputs.task.name == "sft" and not inputs.adapter and _SINCE_FORMAT_1.isdisjoint(changed)


def _settings_1(inputs: "Inputs", before: "Inputs") -> list[Any]:
    """Returns the settings as format 1 digested them, with the sources of `before` where those may have changed."""
    data = _old_data(inputs)
    for split in SPLITS:
        kinds = {type(getattr(before.data, split)), type(getattr(inputs.data, split))}
        if kinds == {str} or (split == "test" and float not in kinds):
            data[split] = _old_data(before)[split]
    return [1, inputs.seed, inputs.commit, _only_format_1(_old_model(inputs)), _only_format_1(data)]


def _only_format_1(section: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if name not in _SINCE_FORMAT_1}


def _has_name_1(tokens: "Prepared", settings: list[Any], inputs: "Inputs", *, test_of: "Inputs") -> bool:
    """Tells whether format 1 gave this folder's name to these settings and files."""
    try:
        files = inputs.hashes("train") + inputs.hashes("eval") + test_of.hashes("test")
    except InputError:  # the test file of then may be gone
        return False
    return _digest(settings, files) == tokens.path.name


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
