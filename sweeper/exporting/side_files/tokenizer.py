"""Writes an export's tokenizer: the base's own files, with the tokens and the template that training changed.

Version 4 of transformers cannot load most of the tokenizers that version 5 saves.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from sweeper.exporting import base_files
from sweeper.exporting.prompting import Prompting
from sweeper.models import model_files
from sweeper.spec.settings import Model

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_OTHER_SETTINGS = ("model_max_length", "padding_side")
_ADD_BOS_UNLESS_TOLD = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_PATHS = ("name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file")


def write(folder: Path, prompting: Prompting, base: model_files.ModelFiles | None, model: Model) -> bool:
    """Writes the tokenizer, and returns whether its chat template is another than the base's."""
    trained = prompting.tokenizer
    original = model_files.read_tokenizer(base.path, model) if base else None
    # An adapter that the study went on from may have brought quite another tokenizer.
    if base and original is not None and original.get_vocab().items() <= trained.get_vocab().items():
        base_files.copy_tokenizer_files(base.path, folder, original)
        _write_changes(folder, prompting, original)
    else:
        _save_for_both_versions(folder, trained)
    with _edited(folder / "tokenizer_config.json") as config:
        for name in _PATHS:
            config.pop(name, None)
    has_new_template = original is None or trained.chat_template != original.chat_template
    if has_new_template and trained.chat_template:
        write_template(folder, trained.chat_template)
    return has_new_template


def _write_changes(folder: Path, prompting: Prompting, original: Any) -> None:
    """Edits the copies of the base's files, where training's tokenizer differs from `original`."""
    trained = prompting.tokenizer
    _write_added_tokens(folder, trained, original)
    _write_settings(folder, trained, original)
    _write_pipeline(folder, prompting)
    if not (folder / "config.json").exists():
        _write_class(folder, trained)
    _write_ends(folder, trained)


@contextlib.contextmanager
def _edited(file: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's content, and writes it back if it has changed."""
    text = "{}"
    if file.exists():
        text = file.read_text(encoding="utf-8")
    content = json.loads(text)
    yield content
    if content != json.loads(text):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_added_tokens(folder: Path, trained: Any, original: Any) -> None:
    known = original.added_tokens_decoder
    added = {
        number: token.__getstate__()
        for number, token in sorted(trained.added_tokens_decoder.items())
        if number not in known or token.__getstate__() != known[number].__getstate__()
    }
    if not added:
        return
    if (folder / "tokenizer.json").exists():
        # All of them: `tokenizers` numbers added tokens by their order, and the base may list some only elsewhere.
        tokens = sorted(trained.added_tokens_decoder.items())
        with _edited(folder / "tokenizer.json") as pipeline:
            pipeline["added_tokens"] = [{"id": number, **token.__getstate__()} for number, token in tokens]
    with _edited(folder / "tokenizer_config.json") as config:
        if "added_tokens_decoder" in config:  # with a new one, transformers would stop reading special_tokens_map.json
            config["added_tokens_decoder"] |= {str(number): token for number, token in added.items()}
    with _edited(folder / "added_tokens.json") as numbers:  # it is read beside a SentencePiece model
        numbers |= {token["content"]: number for number, token in added.items()}


def _write_settings(folder: Path, trained: Any, original: Any) -> None:
    names = (*_NAMED_TOKENS, *_OTHER_SETTINGS)
    changed = {name: getattr(trained, name) for name in names if getattr(trained, name) != getattr(original, name)}
    with _edited(folder / "tokenizer_config.json") as config:
        config |= changed
    if (folder / "special_tokens_map.json").exists():
        with _edited(folder / "special_tokens_map.json") as tokens:
            tokens |= {name: token for name, token in changed.items() if name in _NAMED_TOKENS}


def _write_pipeline(folder: Path, prompting: Prompting) -> None:
    """Gives tokenizer.json the rules that the model was trained with, where its own cut the training texts otherwise.

    Version 5 cuts a text by rules of its own, and version 4 by those in the file.
    """
    backend = getattr(prompting.tokenizer, "backend_tokenizer", None)
    if backend is None:
        return
    trained = _whole_texts(Tokenizer.from_str(backend.to_str()))
    file = folder / "tokenizer.json"
    if file.exists():
        stored = _whole_texts(Tokenizer.from_file(str(file)))
        if all(stored.encode(text).ids == trained.encode(text).ids for text in prompting.texts):
            return
    trained.save(str(file))


def _write_class(folder: Path, trained: Any) -> None:
    """Names the tokenizer's class. transformers may choose it by the model's config, which an adapter lacks."""
    name = type(trained).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    with _edited(folder / "tokenizer_config.json") as config:
        if (config.get("tokenizer_class") or "").removesuffix("Fast") != name.removesuffix("Fast"):
            config["tokenizer_class"] = name


def _write_ends(folder: Path, trained: Any) -> None:
    """Sets the two switches by which version 4 and llama.cpp put tokens around a text.

    Version 5 takes those tokens from tokenizer.json.
    """
    ids = trained("a")["input_ids"]
    with _edited(folder / "tokenizer_config.json") as config:
        switches = dict(config)
        if (config.get("tokenizer_class") or type(trained).__name__).startswith(_ADD_BOS_UNLESS_TOLD):
            switches.setdefault("add_bos_token", True)
        in_training = {
            "add_bos_token": ids[0] == trained.bos_token_id,
            "add_eos_token": ids[-1] == trained.eos_token_id,
        }
        config |= {name: is_on for name, is_on in in_training.items() if switches.get(name, is_on) != is_on}


def _whole_texts(pipeline: Tokenizer) -> Tokenizer:
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline


def write_template(folder: Path, template: str | dict[str, str]) -> None:
    """Writes the chat template into every place where some program looks first."""
    with _edited(folder / "tokenizer_config.json") as config:
        if isinstance(template, dict):
            named = template
            config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        else:
            named = {"default": template}
            config["chat_template"] = template
    _write_template_files(folder, named)
    for name in ("chat_template.json", "processor_config.json"):
        with _edited(folder / name) as config:
            if "chat_template" in config:
                config["chat_template"] = named.get("default")


def _write_template_files(folder: Path, named: dict[str, str]) -> None:
    others = folder / "additional_chat_templates"
    shutil.rmtree(others, ignore_errors=True)
    for name, text in named.items():
        if name == "default":
            (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
        else:
            others.mkdir(exist_ok=True)
            (others / f"{name}.jinja").write_text(text, encoding="utf-8")
    if others.exists():  # a processor refuses the two together
        (folder / "chat_template.json").unlink(missing_ok=True)


def _save_for_both_versions(folder: Path, trained: Any) -> None:
    trained.save_pretrained(folder)
    with _edited(folder / "tokenizer_config.json") as config:
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
