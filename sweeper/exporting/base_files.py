"""Copies the files of the base model that come along. They are chosen by name: a local folder may hold anything."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.models import model_files
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.session.stored_spec import stored_variant_spec
from sweeper.spec.loading import Overrides
from sweeper.spec.settings import Model
from sweeper.store.records import VariantRecord

# Not Mistral's tekken.json and tokenizer.model.v3: a server that finds them ignores the chat template.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja",
)  # fmt: skip
PROCESSOR_FILES = ("*processor_config.json",)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)\s+import|\s+import\s+(\w+))", re.MULTILINE)


def locate(variant: VariantRecord, overrides: Overrides) -> model_files.ModelFiles | None:
    """Returns the files that the study began with, if they can be had. `overrides` may say where they have moved."""
    spec = variant.spec
    if overrides:
        spec = stored_variant_spec(variant, overrides)
    model, _ = spec.built_in()
    try:
        with quiet_libraries():
            base = locate_model(spec, variant)
            if not any((base.path / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")):
                # The cache may hold only the config. This fetches the other small files.
                bare = Model(name=model.name, trust_remote_code=model.trust_remote_code)
                model_files.load_tokenizer(bare, base, generates=False)
    except InputError:
        return None
    if base.commit != variant.model_commit:
        return None
    return base


def copy_model_files(base: Path, folder: Path) -> None:
    """Copies the model's own code, and its processor."""
    _copy_code(base, folder, base / "config.json")
    for file in _copy(base, folder, PROCESSOR_FILES):
        _copy_code(base, folder, file)


def copy_tokenizer_files(base: Path, folder: Path, tokenizer: Any) -> None:
    _copy(base, folder, [*TOKENIZER_FILES, *tokenizer.vocab_files_names.values()])
    config = folder / "tokenizer_config.json"
    if config.exists():
        _copy_code(base, folder, config)


def _copy(base: Path, folder: Path, patterns: Iterable[str]) -> list[Path]:
    files = {file for pattern in patterns for file in base.glob(pattern) if file.is_file()}
    copies = []
    for file in files:
        copy = folder / file.relative_to(base)
        copy.parent.mkdir(exist_ok=True)
        copies.append(shutil.copyfile(file, copy))  # without its mode, so that the user's umask holds
    return copies


def _copy_code(base: Path, folder: Path, config: Path) -> None:
    """Copies the modules that the config's `auto_map` names, and those that they import."""
    auto_map = json.loads(config.read_bytes()).get("auto_map")
    waiting = re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))  # an entry is "module.Class", or a list of such
    seen = set()
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        for copy in _copy(base, folder, [f"{module}.py"]):
            imports = _RELATIVE_IMPORT.findall(copy.read_text(encoding="utf-8"))
            waiting += ["".join(names) for names in imports]
