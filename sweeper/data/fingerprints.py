"""Digests of all that a study's tokens are made from: the settings, the model and the files' bytes."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.readers import sources
from sweeper.errors import InputError
from sweeper.models import adapters
from sweeper.protocol.keys import Keyed
from sweeper.spec.settings import SPLITS, HubSource, Spec

FORMAT = 4  # goes up when the same inputs may give other tokens
_SHAPING = {"pad_token", "added_tokens", "chat_template", "chat_template_args"}


@dataclass(frozen=True)
class Origin(Keyed, keys="settings content test"):
    """What a folder of tokens was made from. It stays the same when files move."""

    settings: dict[str, Any]
    content: str  # a digest of the train and eval sources
    test: str | None  # a digest of the test set's own source, or `auto`

    def has_training_of(self, other: "Origin") -> bool:
        return self.settings == other.settings and self.content == other.content


class Inputs:
    def __init__(self, spec: Spec, commit: str) -> None:
        self.seed, self.commit = spec.seed, commit
        self.model, self.data = spec.built_in()
        self.task = spec.train.task
        self.hashes = functools.cache(self._hash_files)

    @functools.cached_property
    def adapter(self) -> Path | None:
        return adapters.locate(self.model.adapter) if self.model.adapter else None

    @functools.cached_property
    def adapter_digest(self) -> str | None:
        return adapters.digest(self.adapter) if self.adapter else None

    def files(self, split: str) -> list[Path]:
        names = (source.hub if isinstance(source, HubSource) else source for source in self.data.sources(split))
        return [path for name in names if name.startswith("/") for path in sources.files_of(name)]

    def _hash_files(self, split: str) -> bytes:
        hashes = []
        for path in self.files(split):
            try:
                with path.open("rb") as file:
                    hashes.append(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}.") from None
        return b"".join(hashes)

    def content(self, split: str) -> list[Any]:
        hubs = (source.model_dump() for source in self.data.sources(split) if isinstance(source, HubSource))
        return [self.hashes(split).hex(), *hubs]

    def origin(self) -> Origin:
        data = self.data.model_dump(mode="json", exclude=set(filter(self.data.sources, SPLITS)))
        test = _digest(self.content("test")) if self.data.sources("test") else None
        if not isinstance(self.data.test, float):  # a test set of any other kind may change while the study goes on
            test = data.pop("test", test)
        settings = {
            "seed": self.seed,
            "commit": self.commit,
            "model": self.model.model_dump(mode="json", include=_SHAPING),
            "data": data,
            "rows": self.task.rows,  # DPO and ORPO share their tokens
            "has_head": self.task.has_head,
            "adapter": self.adapter_digest,
        }
        return Origin(settings, _digest([self.content("train"), self.content("eval")]), test)

    def folder_name(self) -> str:
        """With the files' paths: notes name them, and they decide which of a folder's files are read."""
        paths = [str(path) for split in SPLITS for path in self.files(split)]
        return _digest([FORMAT, self.origin().to_json(), self.data.model_dump(), paths])


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
