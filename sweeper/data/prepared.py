"""Reads and completes a folder of tokens, which also holds their tokenizer and a summary."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sweeper import manifest
from sweeper.data import questions
from sweeper.data.fingerprints import Origin
from sweeper.data.summary import LossSetSummary, SplitSummary, Summary
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import Folder, entry, write_atomically
from sweeper.spec.settings import SPLITS, Spec


class Prepared(Folder):
    """Names the files in a folder of tokens, and reads them."""

    tokenizer: Path = entry("tokenizer")
    summary_file: Path = entry("summary.json")
    origin_file: Path = entry("inputs.json")
    adapter: Path = entry("adapter")  # a copy of the one that the study goes on from

    def read_summary(self) -> Summary:
        return Summary.from_json(self.summary_json())

    def read_loss_set_summary(self) -> LossSetSummary:
        return LossSetSummary.from_json(self.summary_json())

    def summary_json(self) -> dict[str, Any]:
        """Returns the summary as the JSON in which it is stored."""
        return dict(json.loads(self.summary_file.read_text(encoding="utf-8")))

    def save_summary(self, body: Mapping[str, Any]) -> None:
        """Writes the summary, which completes the folder, and then the manifest."""
        self.summary_file.write_text(json.dumps(body, indent=1), encoding="utf-8")
        self.save_manifest()

    def digest(self) -> str:
        """Returns a digest of the train and eval tokens, and of the adapter."""
        summary = self.read_summary()
        if summary.adapter:
            return f"{summary.digest}+{summary.adapter}"
        return summary.digest

    def trained_tokens(self) -> list[int]:
        """Returns the ids of the tokens whose embeddings an adapter trains."""
        return self.read_summary().trained_tokens

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        """Returns the ids of the tokens that end an answer: those of a chat's turns, and EOS."""
        return list(dict.fromkeys([*self.read_summary().stop_tokens, tokenizer.eos_token_id]))

    def answer_lead(self) -> str | None:
        """Returns what an answer's own words come after, if the rows are chats."""
        chat = self.read_summary().chat
        return chat.answer_lead if chat else None

    def split(self, name: str) -> Split:
        return Split(self.path, name)

    def split_names(self) -> list[str]:
        """Returns the names of the splits that have been written."""
        return [name for name in SPLITS if (self.path / f"{name}.json").exists()]

    def reference(self, *settings: object) -> Path:
        """Returns the folder of the untuned model's log-probabilities, under the settings that shape them."""
        return self.path / "-".join(["untuned", *map(str, settings)]).lower()

    def questions_file(self, name: str) -> Path:
        return self.path / f"{name}.questions.jsonl"

    def questions(self, name: str, most: int) -> list[Question]:
        """Returns the first `most` questions of a split."""
        return questions.read(self.questions_file(name), self.split(name), self.tokenizer, most)

    def save_manifest(self) -> None:
        """Writes the manifest, without the files that are written later."""
        later = [self.origin_file, *self.path.glob("untuned-*/*")]
        text = manifest.text_for(self.path, left_out=[file.name for file in later])
        (self.path / manifest.NAME).write_text(text)

    def is_whole(self) -> bool:
        return manifest.damaged_file(self.path) is None

    def origin(self) -> Origin | None:
        """Returns what the tokens were made from, or None if that is not on record."""
        try:
            return Origin.from_json(json.loads(self.origin_file.read_bytes()))
        except (OSError, ValueError):
            return None

    def save_origin(self, origin: Origin) -> None:
        write_atomically(self.origin_file, json.dumps(origin.to_json()))


@dataclass(frozen=True)
class Measurements:
    """Holds the parts of a `Summary` that are computed from the token files alone."""

    splits: dict[str, SplitSummary]
    overlap: int
    digest: str


def measure_splits(prepared: Prepared, names: list[str]) -> Measurements:
    splits = {name: prepared.split(name) for name in names}
    summaries = {name: summarise(split) for name, split in splits.items()}
    train_keys = splits["train"].keys()
    eval_keys = splits["eval"].keys()
    if "test" in splits:
        is_shared = np.isin(splits["test"].keys(), np.concatenate([train_keys, eval_keys]))
        test_digest = splits["test"].digest().hex()[:16]
        summaries["test"] = replace(summaries["test"], overlap=int(is_shared.sum()), digest=test_digest)
    digest = hashlib.sha256(splits["train"].digest() + splits["eval"].digest()).hexdigest()[:16]
    return Measurements(summaries, overlap=int(np.isin(eval_keys, train_keys).sum()), digest=digest)


def measure(prepared: Prepared, names: list[str]) -> dict[str, Any]:
    """Measures the splits, and returns that part of the summary as it is stored."""
    measured = measure_splits(prepared, names)
    splits = {name: split.to_json() for name, split in measured.splits.items()}
    return {**splits, "overlap": measured.overlap, "digest": measured.digest}


def summarise(split: Split) -> SplitSummary:
    classes = None
    if split.label_names:
        classes = dict(zip(split.label_names, split.labels.counts.tolist(), strict=True))
    return SplitSummary(
        examples=len(split),
        tokens=int(split.sizes.sum()),
        target_tokens=int(split.targets.sum()),
        shortest=int(split.lengths.min()),
        median=int(np.median(split.lengths)),
        longest=int(split.lengths.max()),
        classes=classes,
    )


@dataclass(frozen=True)
class TrainedLengths:
    """Holds what the memory of a step depends on."""

    longest: int  # tokens in any example
    target_share: float  # of the training tokens

    @classmethod
    def of(cls, prepared: Prepared, spec: Spec) -> "TrainedLengths":
        summary = prepared.read_summary()
        if not spec.train.task.learns_from_rewards:
            longest = max(summary.train.longest, summary.eval.longest)
            return cls(longest, target_share=summary.train.target_tokens / summary.train.tokens)
        eval_questions = prepared.questions("eval", spec.most_answers)
        answer = questions.most_new_tokens(spec.sweep.generation.max_new_tokens, prepared.split("eval"), eval_questions)
        longest = int(prepared.split("train").prompt_lengths.max()) + answer
        return cls(longest, target_share=answer / longest)
