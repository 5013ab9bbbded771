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
from sweeper.spec import chat_templates
from sweeper.spec.chat_templates import markers_in
from sweeper.spec.settings import Model

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    commit: str  # the Hub's, or a digest of a local folder
    config: dict[str, Any]

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def hidden_size(self) -> int | None:
        config = self.config.get("text_config") or self.config
        return next(filter(None, map(config.get, ("hidden_size", "d_model", "n_embd", "n_embed"))), None)

    @property
    def generation_config(self) -> dict[str, Any]:
        file = self.path / "generation_config.json"
        try:
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file.is_file() else {}
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}.") from None

    @property
    def stop_tokens(self) -> list[int]:
        """Those at which the untuned model's `generate` stops."""
        configs = (self.generation_config, self.config, self.config.get("text_config") or {})
        ids: Any = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), [])
        return ids if isinstance(ids, list) else [ids]


def locate(model: Model, pinned: str | None = None) -> ModelFiles:
    """Fetches only the config. A pinned commit that is in the Hub cache needs no network."""
    if model.name.startswith("/"):
        path = Path(model.name)
        if not (path / "config.json").is_file():
            raise InputError(f"{path} is not a model folder: it has no config.json.")
        commit = _folder_digest(path)
    else:
        path = _download_config(model.name, pinned or model.revision).parent
        commit = path.name
    try:
        return ModelFiles(path, commit, json.loads((path / "config.json").read_text(encoding="utf-8")))
    except ValueError as error:
        raise InputError(f"{path / 'config.json'} is not valid JSON: {error}.") from None


def at_hand(model: Model) -> ModelFiles | None:
    """The config, if it can be had without the network."""
    if model.name.startswith("/"):
        return locate(model)
    with contextlib.suppress(ValueError):  # not a Hub id
        if isinstance(file := hub.try_to_load_from_cache(model.name, "config.json", revision=model.revision), str):
            return locate(model, Path(file).parent.name)
    return None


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
    """Downloads once, before any trial, so that ranks need no network."""
    for patterns in (["model*.safetensors", *_SMALL_FILES], ["pytorch_model*.bin"]):
        if not _has_weights(files.path) and not model.name.startswith("/"):
            _download(model, files, patterns)
    if not _has_weights(files.path):
        raise InputError(f"{model.name} has no whole set of weights (model.safetensors or pytorch_model.bin).")


def _has_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        shards = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else {name}
        if all((folder / shard).is_file() for shard in shards):
            return True
    return False


def parameter_count(files: ModelFiles) -> int:
    """Of the stored weights, once they are fetched. Pickled ones are taken to be in 16 bits."""
    count = 0
    for path in files.path.glob("model*.safetensors"):
        try:
            file = safe_open(path, "np")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}.") from None
        count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count or sum(path.stat().st_size for path in files.path.glob("pytorch_model*.bin")) // 2


def vocabulary_digest(model: Model, files: ModelFiles) -> int:
    """Equal for tokenizers that cut a text alike. Added tokens, such as a chat's markers, do not count."""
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
        with path.open("rb") as file:
            for start in range(0, size, max(1 << 18, size // 64 if is_weights else 0)):
                file.seek(start)
                digest.update(file.read(1 << 18))
    return digest.hexdigest()[:40]


def read_tokenizer(folder: Path, model: Model) -> Any:
    if not model.trust_remote_code:  # a model's own code may need torch
        imports.transformers_without_torch()
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:
        hint = " Set model.trust_remote_code: true if you trust it." if "trust_remote_code" in str(error) else ""
        raise InputError(f"Cannot load the tokenizer of {model.name}: {str(error).splitlines()[0]}{hint}") from None


def load_tokenizer(model: Model, files: ModelFiles, adapter: Path | None = None, generates: bool = True) -> Any:
    """The adapter's if it has one, else the model's own, with the spec's tokens and template."""
    if not model.name.startswith("/"):
        _download(model, files, _SMALL_FILES)
    tokenizer = read_tokenizer(
        adapter if adapter and (adapter / "tokenizer_config.json").exists() else files.path, model
    )
    has_end = tokenizer.eos_token or (tokenizer.sep_token and not generates)
    if not has_end or not tokenizer("a", add_special_tokens=False)["input_ids"]:
        hint = " An encoder takes train.objective: classification or reward." * bool(tokenizer.sep_token)
        raise InputError(
            f"{model.name} has no tokenizer with an end token. Is it a language model, saved with one?{hint}"
        )
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.added_tokens])
    if model.pad_token is not None and model.pad_token not in tokenizer.get_vocab():
        raise InputError(f"model.pad_token {model.pad_token} is not in the vocabulary. List it in model.added_tokens.")
    tokenizer.pad_token = model.pad_token or tokenizer.pad_token or tokenizer.eos_token
    if named := chat_templates.named(model.chat_template or ""):
        missing = [marker for marker in markers_in(named) if marker not in tokenizer.get_added_vocab()]
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in missing], special_tokens=True)
    tokenizer.chat_template = named or model.chat_template or tokenizer.chat_template
    return tokenizer
