"""Tokenised examples on disk, memory-mapped, so that neither writing nor reading grows with the data."""

import hashlib
import json
from collections.abc import Iterable, Iterator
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
    ids: list[int]  # for an encoder-decoder, the source and then the target
    mask: list[bool]  # which tokens carry loss
    prompt_length: int
    key: str
    answer: str = ""
    asked: tuple[str | None, dict[str, Any]] | None = (
        None  # if a model may be asked it: the prompt, and the row's fields
    )


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    mask: np.ndarray
    prompt_length: int


def write_pool(prefix: Path, examples: Iterable[Encoded], seed: int) -> None:
    """Writes every example of one source. A split is then a list of row numbers in it."""
    end = answer_end = 0
    with ExitStack() as stack:
        ids, masks, answers, index = (
            stack.enter_context(prefix.with_suffix(suffix).open("wb"))
            for suffix in (".ids", ".mask", ".text", ".index")
        )
        for example in examples:
            ids.write(np.array(example.ids, "<i4").tobytes())
            masks.write(bytes(example.mask))
            end += len(example.ids)
            answer_end += answers.write(example.answer.encode())
            key = hashlib.blake2b(example.key.strip().encode(), digest_size=8, salt=seed.to_bytes(8, "little"))
            entry = (end, example.prompt_length, sum(example.mask), answer_end, int.from_bytes(key.digest(), "little"))
            index.write(np.array(entry, INDEX).tobytes())


def read_index(prefix: Path) -> np.ndarray:
    return _mapped(prefix.with_suffix(".index"), INDEX)


def _mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    return np.memmap(path, dtype, mode="r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)


def write_split(folder: Path, name: str, pool: str, rows: np.ndarray) -> None:
    np.save(folder / f"{name}.rows.npy", rows)
    (folder / f"{name}.json").write_text(json.dumps({"pool": pool}))


class Split:
    """The train or eval examples of a prepared folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._prefix = folder / json.loads((folder / f"{name}.json").read_text())["pool"]
        self._rows = np.load(folder / f"{name}.rows.npy")
        self._index = read_index(self._prefix)
        self._ids = _mapped(self._prefix.with_suffix(".ids"), "<i4")
        self._mask = _mapped(self._prefix.with_suffix(".mask"), "?")
        self._ends = self._index["end"][self._rows]
        self.lengths = np.diff(self._index["end"], prepend=0)[self._rows]
        self.targets = self._index["targets"][self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Tokens:
        span = slice(self._ends[number] - self.lengths[number], self._ends[number])
        return Tokens(self._ids[span], self._mask[span], int(self._index["prompt"][self._rows[number]]))

    def keys(self) -> np.ndarray:
        return np.asarray(self._index["key"][self._rows])

    def answer(self, number: int) -> str:
        """The reference text as it was written, before tokenising or truncation."""
        row = self._rows[number]
        start = int(self._index["answer_end"][row - 1]) if row else 0
        with self._prefix.with_suffix(".text").open("rb") as file:
            file.seek(start)
            return file.read(int(self._index["answer_end"][row]) - start).decode()

    def labelled(self, encoder_decoder: bool) -> Iterator[dict[str, list[int]]]:
        """Each example as transformers takes it: labels unshifted, and -100 where there is no loss."""
        for number in range(len(self)):
            tokens = self[number]
            if encoder_decoder:
                source, target = np.split(tokens.ids, [tokens.prompt_length])
                yield {"input_ids": source.tolist(), "labels": target.tolist()}
            else:
                yield {"input_ids": tokens.ids.tolist(), "labels": np.where(tokens.mask, tokens.ids, IGNORED).tolist()}

    def digest(self) -> bytes:
        """Of the examples' content alone. Reads through a small buffer: mapped pages would count as memory."""
        digest = hashlib.sha256(self.lengths.tobytes())
        for suffix, width in ((".ids", 4), (".mask", 1)):
            with self._prefix.with_suffix(suffix).open("rb") as file:
                for end, length in zip(self._ends, self.lengths, strict=True):
                    file.seek((end - length) * width)
                    digest.update(file.read(length * width))
        return digest.digest()
