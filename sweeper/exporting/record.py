"""What an export's folder keeps of its training, so that `eval` can score it when the study is gone."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.prepared import Prepared
from sweeper.data.tokens.token_files import Split
from sweeper.errors import InputError
from sweeper.protocol.keys import Keyed
from sweeper.store import schema

FILE = "sweeper.json"


@dataclass(frozen=True, kw_only=True)
class TrainingFacts(Keyed, keys="labels label_spread trained_tokens adapter trained_rows eval_rows"):
    """Holds what the scoring of other rows needs of the tokens that a model was trained on."""

    labels: list[str]
    label_spread: list[float] | None = None
    trained_tokens: list[int]
    adapter: str | None  # a digest of the one that the study went on from
    trained_rows: str  # hashes of their prompts and of their tokens, in Base64
    eval_rows: str

    @classmethod
    def of(cls, tokens: Prepared) -> "TrainingFacts":
        summary = tokens.read_summary()
        return cls(
            labels=summary.head.labels if summary.head else [],
            label_spread=summary.head.label_spread if summary.head else None,
            trained_tokens=summary.trained_tokens,
            adapter=summary.adapter,
            trained_rows=_packed(tokens.split("train")),
            eval_rows=_packed(tokens.split("eval")),
        )

    @property
    def trained_keys(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.trained_rows), "<u8")

    @property
    def eval_keys(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.eval_rows), "<u8")


def _packed(split: Split) -> str:
    keys = np.concatenate([split.keys(), split.token_keys()])
    return base64.b64encode(np.unique(keys).astype("<u8").tobytes()).decode()


@dataclass(frozen=True, kw_only=True)
class ExportRecord(Keyed, keys="form dtype settings workdir model_commit training"):
    form: str  # a key of `FORMATS`
    dtype: str | None  # of a merged model
    settings: dict[str, Any]  # the variant's spec, with every default written out
    workdir: str  # where its scorers are
    model_commit: str | None
    training: TrainingFacts

    def write(self, folder: Path) -> None:
        body = {"format": schema.FORMAT, **self.to_json(), "training": self.training.to_json()}
        (folder / FILE).write_text(json.dumps(body, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "ExportRecord":
        if not (folder / FILE).is_file():
            raise InputError(
                f"{folder} is a folder, but not one that sweeper export wrote: it has no {FILE}.\n"
                "  Name the study or its spec file. An export of an earlier release, or one from the Hub, must be "
                "exported again."
            )
        try:
            body = json.loads((folder / FILE).read_bytes())
            schema.refuse_newer(body["format"], folder)
            return cls.from_json(body | {"training": TrainingFacts.from_json(body["training"])})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / FILE} is damaged ({error}). Export the model again.") from None
