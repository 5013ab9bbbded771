"""Finds the model's files, pins their version, and builds its tokenizer. Loads no weights."""

import contextlib
import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from safetensors import SafetensorError, safe_open
from tokenizers import AddedToken

from sweeper import imports
from sweeper.errors import QUICKSTART_HINT, InputError, RunError, redact
from sweeper.models import architectures
from sweeper.spec.inputs import chat_templates
from sweeper.spec.settings import Model

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_STRETCH_BYTES = 1 << 18


@dataclass(frozen=True)
class ModelFiles:
    """Holds the folder and the config of one version of a model. The weights may not be downloaded yet."""

    path: Path
    commit: str  # the Hub's, or a digest of a local folder
    config: dict[str, Any]

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def hidden_size(self) -> int | None:
        config = architectures.text_config(self.config)
        for name in ("hidden_size", "d_model", "n_embd", "n_embed"):
            size: int | None = config.get(name)
            if size:
                return size
        return None

    @property
    def generation_config(self) -> dict[str, Any]:
        file = self.path / "generation_config.json"
        if not file.is_file():
            return {}
        return _read_json(file)

    @property
    def stop_tokens(self) -> list[int]:
        """Returns the ids of the tokens at which the untuned model's `generate` stops."""
        for config in (self.generation_config, self.config, architectures.text_config(self.config)):
            ids = config.get("eos_token_id")
            if isinstance(ids, list):
                return ids
            if ids is not None:
                return [ids]
        return []


def locate(model: Model, pinned: str | None = None) -> ModelFiles:
    """Finds the model, and fetches only its config. A pinned commit that is in the Hub cache needs no network."""
    if _is_local(model):
        path = Path(model.name)
        if not (path / "config.json").is_file():
            raise InputError(f"{path} is not a model folder: it has no config.json.")
        commit = _folder_digest(path)
    else:
        path = _download_config(model.name, pinned or model.revision).parent
        commit = path.name
    return ModelFiles(path, commit, _read_json(path / "config.json"))


def at_hand(model: Model) -> ModelFiles | None:
    """Returns the model's files if its config can be had without the network."""
    if _is_local(model):
        return locate(model)
    with contextlib.suppress(ValueError):  # not a Hub id
        cached = hub.try_to_load_from_cache(model.name, "config.json", revision=model.revision)
        if isinstance(cached, str):
            return locate(model, pinned=Path(cached).parent.name)
    return None


def _is_local(model: Model) -> bool:
    return model.name.startswith("/")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None


def _download_config(name: str, revision: str | None) -> Path:
    try:
        return Path(hub.hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:  # HTTP, validation and offline errors share no base class
        reason = redact(str(error.__cause__ or error)).strip().splitlines()[0]
        raise InputError(
            f"Cannot get the model {name}: {reason}\n  Check the name and the network. For a gated model, accept its "
            f"terms at https://huggingface.co/{name} and run: hf auth login\n  {QUICKSTART_HINT}"
        ) from None


def _download(model: Model, files: ModelFiles, patterns: list[str]) -> None:
    try:
        hub.snapshot_download(model.name, revision=files.commit, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:
        raise RunError(redact(f"Cannot download {model.name}: {error}")) from None


def fetch_weights(model: Model, files: ModelFiles) -> None:
    """Downloads the weights once, before any trial, so that ranks need no network."""
    for patterns in (["model*.safetensors", *_SMALL_FILES], ["pytorch_model*.bin"]):
        if not _has_weights(files.path) and not _is_local(model):
            _download(model, files, patterns)
    if not _has_weights(files.path):
        raise InputError(f"{model.name} has no whole set of weights (model.safetensors or pytorch_model.bin).")


def _has_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        shards = {name}
        if index.is_file():
            shards = set(json.loads(index.read_text())["weight_map"].values())
        if all((folder / shard).is_file() for shard in shards):
            return True
    return False


def parameter_count(files: ModelFiles) -> int:
    """Counts the stored parameters, once the weights are fetched. Pickled weights are taken to be in 16 bits."""
    count = 0
    for path in files.path.glob("model*.safetensors"):
        try:
            file = safe_open(path, "np")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}.") from None
        count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    if count:
        return count
    pickled_bytes = sum(path.stat().st_size for path in files.path.glob("pytorch_model*.bin"))
    return pickled_bytes // 2


def vocabulary_digest(model: Model, files: ModelFiles) -> int:
    """Returns a hash that tokenizers share if they cut a text alike.

    Added tokens, such as a chat's markers, do not count.
    """
    tokenizer = load_tokenizer(model, files)
    return hash(frozenset(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()))


def _folder_digest(folder: Path) -> str:
    """Hashes small files whole, and 64 stretches of each large one: reading 140 GB at each start would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        is_weights = path.suffix in _WEIGHT_SUFFIXES
        if not path.is_file() or not (is_weights or path.name.startswith(("config", "token", "chat_template"))):
            continue
        size = path.stat().st_size
        digest.update(f"{path.name}:{size}".encode())
        stride = _STRETCH_BYTES
        if is_weights:
            stride = max(_STRETCH_BYTES, size // 64)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_STRETCH_BYTES))
    return digest.hexdigest()[:40]


def read_tokenizer(folder: Path, model: Model) -> Any:
    """Returns the tokenizer in `folder` as it was saved."""
    if not model.trust_remote_code:  # a model's own code may need torch
        imports.transformers_without_torch()
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:
        message = f"Cannot load the tokenizer of {model.name}: {str(error).splitlines()[0]}"
        if "trust_remote_code" in str(error):
            message += " Set model.trust_remote_code: true if you trust it."
        raise InputError(message) from None


def load_tokenizer(model: Model, files: ModelFiles, adapter: Path | None = None, generates: bool = True) -> Any:
    """Returns the adapter's tokenizer if it has one, or else the model's, with the spec's tokens and template."""
    if not _is_local(model):
        _download(model, files, _SMALL_FILES)
    folder = files.path
    if adapter and (adapter / "tokenizer_config.json").exists():
        folder = adapter
    tokenizer = read_tokenizer(folder, model)
    _check_end_token(tokenizer, model, generates)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.added_tokens])
    _set_pad_token(tokenizer, model)
    if model.chat_template:
        _set_chat_template(tokenizer, model.chat_template)
    return tokenizer


def _check_end_token(tokenizer: Any, model: Model, generates: bool) -> None:
    """Refuses a tokenizer that has no end token or no vocabulary. A separator will do, unless the model generates."""
    has_end = tokenizer.eos_token or (tokenizer.sep_token and not generates)
    if has_end and tokenizer("a", add_special_tokens=False)["input_ids"]:
        return
    message = f"{model.name} has no tokenizer with an end token. Is it a language model, saved with one?"
    if tokenizer.sep_token:
        message += " An encoder takes train.objective: classification, multilabel, regression or reward."
    raise InputError(message)


def _set_pad_token(tokenizer: Any, model: Model) -> None:
    if model.pad_token is not None and model.pad_token not in tokenizer.get_vocab():
        raise InputError(f"model.pad_token {model.pad_token} is not in the vocabulary. List it in model.added_tokens.")
    tokenizer.pad_token = model.pad_token or tokenizer.pad_token or tokenizer.eos_token


def _set_chat_template(tokenizer: Any, name_or_source: str) -> None:
    """Gives the tokenizer the spec's template. A named one brings the markers that the tokenizer lacks."""
    named = chat_templates.named(name_or_source)
    if named:
        missing = [marker for marker in chat_templates.markers_in(named) if marker not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in missing], special_tokens=True)
    tokenizer.chat_template = named or name_or_source
