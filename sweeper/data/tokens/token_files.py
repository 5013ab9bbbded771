"""Tokenised examples on disk, memory-mapped, so that neither writing nor reading grows with the data."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

IGNORED = -100

# One entry for each example; `end` and `answer_end` are offsets into the other files.
INDEX = np.dtype([(name, "<i8") for name in ("end", "prompt", "targets", "answer_end")] + [("key", "<u8")])


@dataclass(frozen=True)
class Encoded:
    ids: list[int]  # for an encoder-decoder, the source and then the target; for a pair, the chosen and the rejected
    mask: list[bool]  # which tokens carry loss; for a classifier or an encoder, which are of the second text
    prompt_length: int
    key: str
    answer: str = ""
    asked: tuple[str | None, dict[str, Any]] | None = None  # if a model may be asked it: prompt, and the row's fields
    extra: int | None = None  # where a pair's rejected side begins; a label's number; or the answer's bytes, -1 if cut
    targets: int | None = None  # what it adds to the eval loss's denominator, if not its masked tokens


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    mask: np.ndarray
    prompt_length: int


def write_pool(prefix: Path, examples: Iterable[Encoded], seed: int) -> None:
    """Writes every example of one source. A split is then a list of row numbers in it."""
    end = answer_end = 0
    with ExitStack() as stack:
        ids, masks, answers, index, extras = (
            stack.enter_context(prefix.with_suffix(suffix).open("wb"))
            for suffix in (".ids", ".mask", ".text", ".index", ".extra")
        )
        for example in examples:
            ids.write(np.array(example.ids, "<i4").tobytes())
            masks.write(bytes(example.mask))
            end += len(example.ids)
            answer_end += answers.write(example.answer.encode())
            targets = sum(example.mask) if example.targets is None else example.targets
            extras.write(b"" if example.extra is None else example.extra.to_bytes(8, "little", signed=True))
            entry = (end, example.prompt_length, targets, answer_end, key_of(example.key, seed))
            index.write(np.array(entry, INDEX).tobytes())


def key_of(prompt: str, seed: int) -> int:
    digest = hashlib.blake2b(prompt.strip().encode(errors="replace"), digest_size=8, salt=seed.to_bytes(8, "little"))
    return int.from_bytes(digest.digest(), "little")


def read_index(prefix: Path) -> np.ndarray:
    return _mapped(prefix.with_suffix(".index"), INDEX)


def read_extras(prefix: Path) -> np.ndarray:
    return _mapped(prefix.with_suffix(".extra"), "<i8")


def _mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    return np.memmap(path, dtype, mode="r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)


def write_split(folder: Path, name: str, pool: str, rows: np.ndarray, **facts: Any) -> None:
    """`facts` are `pairs`, or the names of the `labels` with the `classes` that the pool's numbers stand for."""
    np.save(folder / f"{name}.rows.npy", rows)
    (folder / f"{name}.json").write_text(json.dumps({"pool": pool} | facts))


class Split:
    """The train or eval examples of a prepared folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._facts = json.loads((folder / f"{name}.json").read_text())
        self._prefix, self.name = folder / self._facts["pool"], name
        self._rows = np.load(folder / f"{name}.rows.npy")
        self._index = read_index(self._prefix)
        self._ids = _mapped(self._prefix.with_suffix(".ids"), "<i4")
        self._mask = _mapped(self._prefix.with_suffix(".mask"), "?")
        self._ends = self._index["end"][self._rows]
        self.sizes = np.diff(self._index["end"], prepend=0)[self._rows]  # all of an example's tokens
        self.targets = self._index["targets"][self._rows]
        self.has_pairs, self.label_names = bool(self._facts.get("pairs")), self._facts.get("labels", [])
        extras = read_extras(self._prefix)[self._rows] if self.has_pairs or self.label_names else self._rows[:0]
        self.labels = np.array(self._facts.get("classes", []), int)[extras if self.label_names else []]
        self.first_lengths = extras if self.has_pairs else self.sizes
        self.lengths = np.maximum(extras, self.sizes - extras) if self.has_pairs else self.sizes  # its longest sequence

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Tokens:
        """Of a pair, the chosen side."""
        return self.sequences(number)[0]

    def sequences(self, number: int) -> list[Tokens]:
        start, end = self._ends[number] - self.sizes[number], self._ends[number]
        middle, prompt = start + self.first_lengths[number], int(self._index["prompt"][self._rows[number]])
        spans = [slice(start, middle), slice(middle, end)][: 1 + self.has_pairs]
        return [Tokens(self._ids[span], self._mask[span], prompt) for span in spans]

    def answer_bytes(self, decode: Callable[[list[int]], str]) -> list[int]:
        """Of each example's text that carries loss. Where that is not known, as of one that was cut, by decoding."""
        counts = read_extras(self._prefix)[self._rows].tolist()
        return [
            count if count >= 0 else max(1, len(decode(self[number].ids[self[number].mask].tolist()).encode()))
            for number, count in enumerate(counts)
        ]

    def last_tokens(self) -> set[int]:
        ends = np.concatenate([self._ends, self._ends - self.sizes + self.first_lengths])
        return set(np.unique(self._ids[ends - 1]).tolist())

    def keys(self) -> np.ndarray:
        return np.asarray(self._index["key"][self._rows])

    def answer(self, number: int) -> str:
        """The reference text as it was written, before tokenising or truncation."""
        row = self._rows[number]
        start = int(self._index["answer_end"][row - 1]) if row else 0
        with self._prefix.with_suffix(".text").open("rb") as file:
            file.seek(start)
            return file.read(int(self._index["answer_end"][row]) - start).decode()

    def labelled(self, encoder_decoder: bool) -> Iterator[dict[str, Any]]:
        """Each example as transformers takes it: labels unshifted, and -100 where there is no loss."""
        for number in range(len(self)):
            tokens = self[number]
            if encoder_decoder:
                source, target = np.split(tokens.ids, [tokens.prompt_length])
                yield {"input_ids": source.tolist(), "labels": target.tolist()}
            elif self.label_names:
                types = {"token_type_ids": tokens.mask.astype(int).tolist()} if tokens.mask.any() else {}
                yield {"input_ids": tokens.ids.tolist(), **types, "labels": int(self.labels[number])}
            else:
                sides = [
                    {"input_ids": each.ids.tolist(), "labels": np.where(each.mask, each.ids, IGNORED).tolist()}
                    for each in self.sequences(number)
                ]
                yield dict(zip(("chosen", "rejected"), sides, strict=True)) if self.has_pairs else sides[0]

    def digest(self) -> bytes:
        """Of the examples' content alone. Reads through a small buffer: mapped pages would count as memory."""
        digest = hashlib.sha256(self.sizes.tobytes())
        if self.has_pairs or self.label_names:
            digest.update(self.first_lengths.tobytes() + self.labels.tobytes() + repr(self.label_names).encode())
        for suffix, width in ((".ids", 4), (".mask", 1)):
            with self._prefix.with_suffix(suffix).open("rb") as file:
                for end, length in zip(self._ends, self.sizes, strict=True):
                    file.seek((end - length) * width)
                    digest.update(file.read(length * width))
        return digest.digest()
