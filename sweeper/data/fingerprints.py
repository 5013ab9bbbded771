"""Digests all that a study's tokens are made from: the settings, the model and the files' bytes."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.data.readers import finding, sources
from sweeper.errors import InputError
from sweeper.models import adapters
from sweeper.protocol.keys import Keyed
from sweeper.spec.settings import SPLITS, HubSource, Spec

FORMAT = 5  # goes up when the same inputs may give other tokens
_TOKENIZER_SETTINGS = {"pad_token", "added_tokens", "chat_template", "chat_template_args"}


@dataclass(frozen=True)
class Origin(Keyed, keys="settings content test"):
    """Says what a folder of tokens was made from. It stays the same when files move.

    Its `repr` goes into the name of a folder whose test set was replaced, so the class and its fields keep their names.
    """

    settings: dict[str, Any]
    content: str  # a digest of the train and eval sources
    test: str | None  # a digest of the test set's own source, or `auto`


class Inputs:
    """Holds all that shapes a spec's tokens. Each file is hashed once."""

    def __init__(self, spec: Spec, commit: str) -> None:
        self.seed = spec.seed
        self.commit = commit
        self.model, self.data = spec.built_in()
        self.task = spec.train.task
        self.hashes = functools.cache(self._hash_files)

    @functools.cached_property
    def adapter(self) -> Path | None:
        if not self.model.adapter:
            return None
        return adapters.locate(self.model.adapter)

    @functools.cached_property
    def adapter_digest(self) -> str | None:
        if not self.adapter:
            return None
        return adapters.digest(self.adapter)

    def files(self, split: str) -> list[Path]:
        """Returns the local files that a split's sources name."""
        files = []
        for source in self.data.sources(split):
            name = sources.name_of(source)
            if name.startswith("/"):
                files += finding.files_of(name)
        return files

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
        """Returns what tells a split's rows apart: the hashes of its files, and the settings of its Hub datasets."""
        hubs = [source.model_dump() for source in self.data.sources(split) if isinstance(source, HubSource)]
        return [self.hashes(split).hex(), *hubs]

    def origin(self) -> Origin:
        splits_with_sources = {split for split in SPLITS if self.data.sources(split)}
        data = self.data.model_dump(mode="json", exclude=splits_with_sources)
        test = None
        if "test" in splits_with_sources:
            test = _digest(self.content("test"))
        elif not isinstance(self.data.test, float):  # a test set of any other kind may change while the study goes on
            test = data.pop("test", None)
        settings = {
            "seed": self.seed,
            "commit": self.commit,
            "model": self.model.model_dump(mode="json", include=_TOKENIZER_SETTINGS),
            "data": data,
            "rows": self.task.rows,  # DPO and ORPO share their tokens
            "has_head": self.task.has_head,
            "problem_type": self.task.problem_type,
            "adapter": self.adapter_digest,
        }
        return Origin(settings, content=_digest([self.content("train"), self.content("eval")]), test=test)

    def folder_name(self) -> str:
        """Returns the name of the folder for these tokens.

        Unlike the origin, it depends on the files' paths: notes name them, and they decide which files are read.
        """
        paths = []
        for split in SPLITS:
            paths += [str(path) for path in self.files(split)]
        return _digest([FORMAT, self.origin().to_json(), self.data.model_dump(), paths])


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
