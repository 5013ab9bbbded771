"""Digests of all that a study's tokens are made from: the settings, the model and the files' bytes."""

import contextlib
import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data import adapters
from sweeper.data.readers import sources
from sweeper.errors import InputError
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import SPLITS, HubSource, Spec

FORMAT = 2  # goes up when the same inputs may give other tokens
_SHAPING = {"pad_token", "added_tokens", "chat_template", "chat_template_args"}
_SINCE_FORMAT_1 = {"chat_template_args", "system", "encoding", "overlap"}


@dataclass(frozen=True)
class Origin:
    """It stays the same when files move, and when a release adds a setting."""

    scores: str  # of the train and eval tokens
    test: str | None  # of a test set that is a source of its own


class Inputs:
    def __init__(self, spec: Spec, commit: str) -> None:
        self.seed, self.commit = spec.seed, commit
        self.model, self.data = spec.built_in()
        self.task = spec.train.task
        self._hashes = functools.cache(self._hash_files)

    @functools.cached_property
    def adapter(self) -> Path | None:
        return adapters.locate(self.model.adapter) if self.model.adapter else None

    @functools.cached_property
    def adapter_digest(self) -> str | None:
        return adapters.digest(self.adapter) if self.adapter else None

    def _beyond_sft(self) -> list[Any]:
        """DPO and ORPO share their tokens."""
        found = [self.task.rows, self.task.has_head, self.adapter_digest]
        return found if self.task is not SFT or self.adapter else []

    def _files(self, split: str) -> list[Path]:
        names = (source.hub if isinstance(source, HubSource) else source for source in self.data.sources(split))
        return [path for name in names if name.startswith("/") for path in sources.files_of(name)]

    def _hash_files(self, split: str) -> bytes:
        hashes = []
        for path in self._files(split):
            try:
                with path.open("rb") as file:
                    hashes.append(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}.") from None
        return b"".join(hashes)

    def content(self, split: str) -> list[Any]:
        hubs = (source.model_dump() for source in self.data.sources(split) if isinstance(source, HubSource))
        return [self._hashes(split).hex(), *hubs]

    def are_local(self) -> bool:
        return all(isinstance(source, str) for split in SPLITS for source in self.data.sources(split))

    def origin(self) -> Origin:
        data = self.data.model_dump(exclude_defaults=True, exclude=set(filter(self.data.sources, SPLITS)))
        model = self.model.model_dump(include=_SHAPING, exclude_defaults=True)
        contents = self.content("train"), self.content("eval")
        scores = _digest([self.seed, self.commit, model, data, *contents, *self._beyond_sft()])
        return Origin(scores, _digest(self.content("test")) if self.data.sources("test") else None)

    def folder_name(self) -> str:
        """With the files' paths: notes name them, and they decide which of a folder's files are read."""
        paths = [str(path) for split in SPLITS for path in self._files(split)]
        return _digest([FORMAT, self.origin().scores, self.origin().test, self.data.model_dump(), paths])

    def origin_in_format_1(self, name: str, stored: Spec) -> Origin | None:
        """If format 1 made the folder `name` from these train and eval inputs, when they were where `stored` says."""
        if self._beyond_sft() or any(
            section.model_dump(include=_SINCE_FORMAT_1, exclude_defaults=True) for section in (self.model, self.data)
        ):
            return None
        before, data = Inputs(stored, self.commit), self.data.model_dump(exclude=_SINCE_FORMAT_1)
        for split in SPLITS:
            kinds = {type(getattr(inputs.data, split)) for inputs in (before, self)}
            if kinds == {str} or (split == "test" and float not in kinds):
                data[split] = before.data.model_dump()[split]
        settings = [1, self.seed, self.commit, self.model.model_dump(include=_SHAPING - _SINCE_FORMAT_1), data]
        for tested in (self, before):
            with contextlib.suppress(InputError):  # the test file of then may be gone
                if _digest(settings, self._hashes("train") + self._hashes("eval") + tested._hashes("test")) == name:
                    same = tested is self and (self.are_local() or self.data.test == before.data.test)
                    unknown = "another" if before.data.sources("test") else None
                    return Origin(self.origin().scores, self.origin().test if same else unknown)
        return None


def _digest(settings: Any, more: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(settings).encode() + more).hexdigest()[:16]
