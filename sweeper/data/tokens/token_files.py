"""Keeps tokenised examples on disk, memory-mapped, so that neither writing nor reading grows with the data.

A pool holds all of a source's examples, in the files `.ids`, `.mask`, `.text` (the answers), `.index` and `.extra`.
One for `grpo` also has `.asked`, with each example's question. A split is a list of a pool's rows.
"""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sweeper.data.labels.stored import Labels

IGNORED = -100  # the label that transformers gives no loss
_STORED_NONE = -1  # how the files say that a size is unknown

# One entry for each example; `end` and `answer_end` are offsets into the other files.
INDEX = np.dtype([("end", "<i8"), ("prompt", "<i8"), ("targets", "<i8"), ("answer_end", "<i8"), ("key", "<u8")])


class Asked(NamedTuple):
    """Holds what is needed to put an example to a model as a question."""

    prompt: str | None  # None if it must be decoded from the tokens
    fields: dict[str, Any]  # the row's
    place: str | None = None  # these two are as in a `Question`
    given: str | list[dict[str, Any]] | None = None
    other_answers: tuple[str, ...] = ()  # as right as the example's own


@dataclass(frozen=True)
class Encoded:
    """Holds one tokenised example, before it is written."""

    ids: list[int]  # for an encoder-decoder, the source and then the target; for a pair, the chosen and the rejected
    mask: list[bool]  # which tokens carry loss; for a classifier or an encoder, which are of the second text
    prompt_length: int
    key: str  # examples with the same key stay on one side of a split
    answer: str = ""
    asked: Asked | None = None  # None if a model is never asked it
    answer_bytes: int | None = None  # of the text that carries loss; None if that is unknown, as when it was cut
    rejected_start: int | None = None  # for a pair
    label: int | None = None  # for a labelled text: the label's number in the pool
    targets: int | None = None  # what it adds to the eval loss's denominator, if not its masked tokens

    @property
    def extra(self) -> int:
        """Returns the one number that the `.extra` file holds for this kind of example."""
        for number in (self.rejected_start, self.label, self.answer_bytes):
            if number is not None:
                return number
        return _STORED_NONE


@dataclass(frozen=True)
class Tokens:
    """Holds one sequence as it is read back."""

    ids: np.ndarray
    mask: np.ndarray
    prompt_length: int


def write_pool(prefix: Path, examples: Iterable[Encoded], seed: int) -> None:
    """Writes every example of one source. A split is then a list of row numbers in it."""
    end = 0
    answer_end = 0
    with (
        prefix.with_suffix(".ids").open("wb") as ids,
        prefix.with_suffix(".mask").open("wb") as masks,
        prefix.with_suffix(".text").open("wb") as answers,
        prefix.with_suffix(".index").open("wb") as index,
        prefix.with_suffix(".extra").open("wb") as extras,
    ):
        for example in examples:
            ids.write(np.array(example.ids, "<i4").tobytes())
            masks.write(bytes(example.mask))
            end += len(example.ids)
            answer_end += answers.write(example.answer.encode())
            extras.write(example.extra.to_bytes(8, "little", signed=True))
            targets = sum(example.mask) if example.targets is None else example.targets
            entry = (end, example.prompt_length, targets, answer_end, key_of(example.key, seed))
            index.write(np.array(entry, INDEX).tobytes())


def key_of(prompt: str, seed: int) -> int:
    """Returns a seeded 64-bit hash of a prompt, without the white space around it."""
    digest = hashlib.blake2b(prompt.strip().encode(errors="replace"), digest_size=8, salt=seed.to_bytes(8, "little"))
    return int.from_bytes(digest.digest(), "little")


def key_of_tokens(ids: Sequence[int] | np.ndarray) -> int:
    """Returns a 64-bit hash of all of an example's tokens."""
    return int.from_bytes(hashlib.blake2b(np.asarray(ids, "<i4").tobytes(), digest_size=8).digest(), "little")


def asked_file(prefix: Path) -> Path:
    return prefix.with_suffix(".asked")


def read_index(prefix: Path) -> np.ndarray:
    return _mapped(prefix.with_suffix(".index"), INDEX)


def read_extras(prefix: Path) -> np.ndarray:
    """Returns each example's `Encoded.extra`."""
    return _mapped(prefix.with_suffix(".extra"), "<i8")


def _mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r").view(np.ndarray)


def write_split(
    folder: Path, name: str, pool: str, rows: np.ndarray, has_pairs: bool = False, labels: dict[str, Any] | None = None
) -> None:
    """Writes a split as these rows of a pool. `labels` are from `stored.describe`."""
    np.save(folder / f"{name}.rows.npy", rows)
    description: dict[str, Any] = {"pool": pool}
    if has_pairs:
        description["pairs"] = True
    description |= labels or {}
    (folder / f"{name}.json").write_text(json.dumps(description))


class Split:
    """Reads the train, eval or test examples of a prepared folder."""

    def __init__(self, folder: Path, name: str, whole_pool: bool = False) -> None:
        """With `whole_pool`, it has every example of the pool that the split was taken from."""
        description = json.loads((folder / f"{name}.json").read_text())
        self.name = name
        self.has_pairs = bool(description.get("pairs"))
        self.has_labels = "classes" in description or "values" in description
        self.label_names: list[str] = description.get("labels", [])  # a classifier's classes
        self._description = description
        self.pool: Path = folder / description["pool"]
        self.has_prompts = asked_file(self.pool).exists()  # then it is of `grpo`
        self._index = read_index(self.pool)
        if whole_pool:
            self._rows = np.arange(len(self._index))
        else:
            self._rows = np.load(folder / f"{name}.rows.npy")
        self._ids = _mapped(self.pool.with_suffix(".ids"), "<i4")
        self._mask = _mapped(self.pool.with_suffix(".mask"), "?")
        self._ends = self._index["end"][self._rows]

        # Each of these has one entry for each example. The first three differ only for pairs.
        self.sizes = np.diff(self._index["end"], prepend=0)[self._rows]  # all of its tokens
        self.first_lengths = self.sizes  # those of its chosen side
        self.lengths = self.sizes  # those of its longer side
        if self.has_pairs:
            self.first_lengths = self._extras()
            self.lengths = np.maximum(self.first_lengths, self.sizes - self.first_lengths)
        self.prompt_lengths = self._index["prompt"][self._rows]
        self.targets = self._index["targets"][self._rows]

    @functools.cached_property
    def labels(self) -> Labels:
        """Holds the examples' labels, if it `has_labels`."""
        return Labels(self._description, self._extras())

    def _extras(self) -> np.ndarray:
        return np.asarray(read_extras(self.pool)[self._rows])

    def pool_row(self, number: int) -> int:
        """Returns an example's number in the pool."""
        return int(self._rows[number])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Tokens:
        """Returns an example's sequence, which for a pair is the chosen side."""
        return self.sequences(number)[0]

    def sequences(self, number: int) -> list[Tokens]:
        """Returns an example's one sequence, or a pair's chosen and rejected side."""
        end = self._ends[number]
        start = end - self.sizes[number]
        spans = [slice(start, end)]
        if self.has_pairs:
            middle = start + self.first_lengths[number]
            spans = [slice(start, middle), slice(middle, end)]
        prompt_length = int(self.prompt_lengths[number])
        return [Tokens(self._ids[span], self._mask[span], prompt_length) for span in spans]

    def answer_bytes(self, decode: Callable[[list[int]], str]) -> list[int]:
        """Returns the bytes of each example's text that carries loss. Where that is unknown, it is decoded."""
        counts = []
        for number, count in enumerate(self._extras().tolist()):
            if count == _STORED_NONE:
                tokens = self[number]
                text = decode(tokens.ids[tokens.mask].tolist())
                count = max(1, len(text.encode()))
            counts.append(count)
        return counts

    def last_tokens(self) -> set[int]:
        """Returns the tokens with which the sequences end."""
        first_ends = self._ends - self.sizes + self.first_lengths
        ends = np.concatenate([self._ends, first_ends])
        return set(np.unique(self._ids[ends - 1]).tolist())

    def keys(self) -> np.ndarray:
        """Returns each example's `key_of` its prompt."""
        return np.asarray(self._index["key"][self._rows])

    def token_keys(self) -> np.ndarray:
        """Returns each example's `key_of_tokens`."""
        spans = zip(self._ends.tolist(), self.sizes.tolist(), strict=True)
        return np.array([key_of_tokens(self._ids[end - size : end]) for end, size in spans], "<u8")

    def answer(self, number: int) -> str:
        """Returns the reference text as it was written, before tokenising or truncation."""
        row = self._rows[number]
        start = int(self._index["answer_end"][row - 1]) if row else 0
        end = int(self._index["answer_end"][row])
        with self.pool.with_suffix(".text").open("rb") as file:
            file.seek(start)
            return file.read(end - start).decode()

    def labelled(self, encoder_decoder: bool) -> Iterator[dict[str, Any]]:
        """Yields each example as transformers takes it: labels unshifted, and -100 where there is no loss."""
        for number in range(len(self)):
            tokens = self[number]
            if encoder_decoder:
                source, target = np.split(tokens.ids, [tokens.prompt_length])
                yield {"input_ids": source.tolist(), "labels": target.tolist()}
            elif self.has_labels:
                yield _for_head(tokens, self.labels.as_targets(np.array([number]))[0].tolist())
            elif self.has_pairs:
                chosen, rejected = self.sequences(number)
                yield {"chosen": _for_causal_model(chosen), "rejected": _for_causal_model(rejected)}
            else:
                yield _for_causal_model(tokens)

    def digest(self) -> bytes:
        """Returns a digest of the examples' content alone. It reads the files: mapped pages would count as memory."""
        digest = hashlib.sha256(self.sizes.tobytes())
        if self.has_pairs or self.has_labels:
            labels = self.labels.content() if self.has_labels else b"[]"
            digest.update(self.first_lengths.tobytes() + labels)
        for suffix, width in ((".ids", 4), (".mask", 1)):
            with self.pool.with_suffix(suffix).open("rb") as file:
                for end, length in zip(self._ends, self.sizes, strict=True):
                    file.seek((end - length) * width)
                    digest.update(file.read(length * width))
        return digest.digest()


def join_pools(prefix: Path, wholes: Sequence[Split]) -> None:
    """Writes one pool with the examples of several whole ones, in their order. Each label is numbered as its row."""
    suffixes = [".ids", ".mask", ".text"]
    if wholes[0].has_prompts:
        suffixes.append(".asked")
    for suffix in suffixes:
        with prefix.with_suffix(suffix).open("wb") as joined:
            for whole in wholes:
                with whole.pool.with_suffix(suffix).open("rb") as part:
                    shutil.copyfileobj(part, joined)
    indices: list[np.ndarray] = []
    extras = []
    for whole in wholes:
        index = np.array(read_index(whole.pool))
        if indices:
            index["end"] += indices[-1]["end"][-1]
            index["answer_end"] += indices[-1]["answer_end"][-1]
        indices.append(index)
        extras.append(read_extras(whole.pool))
    if wholes[0].has_labels:
        extras = [np.arange(sum(map(len, wholes)))]
    np.concatenate(indices).tofile(prefix.with_suffix(".index"))
    np.concatenate(extras).astype("<i8").tofile(prefix.with_suffix(".extra"))


def _for_causal_model(tokens: Tokens) -> dict[str, Any]:
    return {"input_ids": tokens.ids.tolist(), "labels": np.where(tokens.mask, tokens.ids, IGNORED).tolist()}


def _for_head(tokens: Tokens, label: Any) -> dict[str, Any]:
    example = {"input_ids": tokens.ids.tolist()}
    if tokens.mask.any():
        example["token_type_ids"] = tokens.mask.astype(int).tolist()
    example["labels"] = label
    return example
