"""A folder of tokens, with its tokenizer and a summary."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from sweeper import manifest
from sweeper.data import questions
from sweeper.data.fingerprints import Origin
from sweeper.data.tokens import token_files
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import Folder, entry, write_atomically
from sweeper.spec.settings import SPLITS


class Prepared(Folder):
    tokenizer: Path = entry("tokenizer")
    summary_file: Path = entry("summary.json")
    origin_file: Path = entry("inputs.json")
    adapter: Path = entry("adapter")  # a copy of the one that the study goes on from

    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.summary_file.read_text(encoding="utf-8")))

    def digest(self) -> str:
        """Of the train and eval tokens, and of the adapter."""
        return "+".join(filter(None, map(self.summary().get, ("digest", "adapter"))))

    def split(self, name: str) -> token_files.Split:
        return token_files.Split(self.path, name)

    def reference(self, *settings: object) -> Path:
        """The folder of the untuned model's log-probabilities, under the settings that shape them."""
        return self.path / "-".join(["untuned", *map(str, settings)]).lower()

    def questions_file(self, name: str) -> Path:
        return self.path / f"{name}.questions.jsonl"

    def questions(self, name: str, most: int) -> list[Question]:
        return questions.read(self.questions_file(name), self.split(name), self.tokenizer, most)

    def save_summary(self, summary: dict[str, Any]) -> None:
        names = [name for name in SPLITS if (self.path / f"{name}.json").exists()]
        self.summary_file.write_text(json.dumps(summary | measure(self, names), indent=1), encoding="utf-8")
        self.save_manifest()

    def save_manifest(self) -> None:
        """Without the files that are written later."""
        later = [self.origin_file, *self.path.glob("untuned-*/*")]
        (self.path / manifest.NAME).write_text(manifest.text_for(self.path, [file.name for file in later]))

    def is_whole(self) -> bool:
        return manifest.damaged_file(self.path) is None

    def origin(self) -> Origin | None:
        try:
            return Origin.from_json(json.loads(self.origin_file.read_bytes()))
        except (OSError, ValueError):
            return None

    def save_origin(self, origin: Origin) -> None:
        write_atomically(self.origin_file, json.dumps(origin.to_json()))

    def trained_tokens(self) -> list[int]:
        """Those whose embeddings an adapter trains."""
        return list(self.summary()["trained_tokens"])

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        """The tokens that end the answers, which in a chat may be others than EOS; and EOS."""
        return list(dict.fromkeys([*self.summary()["stop_tokens"], tokenizer.eos_token_id]))


def measure(prepared: Prepared, names: list[str]) -> dict[str, Any]:
    splits = {name: prepared.split(name) for name in names}
    facts: dict[str, Any] = {
        name: {
            "examples": len(split),
            "tokens": int(split.sizes.sum()),
            "target_tokens": int(split.targets.sum()),
            "shortest": int(split.lengths.min()),
            "median": int(np.median(split.lengths)),
            "longest": int(split.lengths.max()),
        }
        | ({"classes": _balance(split)} if split.label_names else {})
        for name, split in splits.items()
    }
    facts["overlap"] = int(np.isin(splits["eval"].keys(), splits["train"].keys()).sum())
    if "test" in splits:
        chosen_on = np.concatenate([splits["train"].keys(), splits["eval"].keys()])
        facts["test"]["overlap"] = int(np.isin(splits["test"].keys(), chosen_on).sum())
        facts["test"]["digest"] = splits["test"].digest().hex()[:16]
    facts["digest"] = hashlib.sha256(splits["train"].digest() + splits["eval"].digest()).hexdigest()[:16]
    return facts


def _balance(split: token_files.Split) -> dict[str, int]:
    counts = np.bincount(split.labels, minlength=len(split.label_names))
    return dict(zip(split.label_names, counts.tolist(), strict=True))
