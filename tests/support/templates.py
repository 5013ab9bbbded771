"""Gives the real chat templates that TRL ships, each with a tokenizer that has its markers."""

import itertools
import json
import re
from importlib.util import find_spec
from pathlib import Path

from tests.support import tiny

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_MARKERS = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|assistant)>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template):
    tokenizer = tiny.build_tokenizer("mistral")
    tokenizer.add_tokens(sorted(set(_MARKERS.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def model_with(template, folder):
    """Returns a model's folder without weights, which is all that tokenising needs."""
    tokenizer = tokenizer_for(template)
    tokenizer.save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(tokenizer)}))
    return str(Path(folder).absolute())


def marked(prepared, tokenizer=None):
    """Returns each training example as text, with its targets in brackets."""
    from transformers import AutoTokenizer

    tokenizer = tokenizer or AutoTokenizer.from_pretrained(prepared.tokenizer)
    return [_marked_text(example, tokenizer) for example in prepared.split("train").labelled(encoder_decoder=False)]


def _marked_text(example, tokenizer):
    labelled = list(zip(example["input_ids"], example["labels"], strict=True))
    assert all(label in (-100, token) for token, label in labelled)
    text = ""
    for is_target, run in itertools.groupby(labelled, key=lambda pair: pair[1] != -100):
        stretch = tokenizer.decode([token for token, _ in run])
        text += f"«{stretch}»" if is_target else stretch
    return text


def targets(texts):
    return re.findall("«(.*?)»", "".join(texts), re.DOTALL)
