"""Takes an export from its options to its folder and the Hub. All that can be refused is refused before any work."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.exporting import base_files, hub
from sweeper.exporting.choice import Choice
from sweeper.exporting.folder import Written, write_folder
from sweeper.exporting.gguf import conversion, quantizations
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.interface import Options, Request, missing_base
from sweeper.exporting.result import result_of
from sweeper.exporting.staging import refuse_used, staged
from sweeper.session.preflight import set_up_for_exporting
from sweeper.spec.loading import Overrides
from sweeper.store.records import VariantRecord
from sweeper.wording import printable

FILE_FORMATS = ("safetensors", "gguf")
_UNSENT_FILE = ".not-uploaded.json"


@dataclass(frozen=True)
class _Unsent:
    """An export whose upload the same command may take up again."""

    asked: list[Any]
    result: dict[str, Any]
    files: list[str]
    card: str


def checked_options(
    *,
    merge: bool,
    format: str,
    quantize: str | None,
    llama_cpp: str | os.PathLike[str] | None,
    push_to_hub: str | None,
    public: bool,
    overrides: Overrides,
) -> Options:
    if format not in FILE_FORMATS:
        raise InputError(f"--format {format} is unknown. Choose from: {', '.join(FILE_FORMATS)}.")
    if format != "gguf" and (quantize or llama_cpp):
        raise InputError("--quantize and --llama-cpp go with --format gguf, which is missing.")
    if public and not push_to_hub:
        raise InputError("--public goes with --push-to-hub REPO, which is missing.")
    return Options(
        merge=merge,
        quantization=quantizations.checked(quantize),
        llama_cpp=LlamaCpp.find(llama_cpp) if format == "gguf" else None,
        push_to_hub=push_to_hub,
        public=public,
        overrides=overrides,
    )


@dataclass(frozen=True, kw_only=True)
class Delivery:
    folder: Path
    options: Options
    variant: VariantRecord
    model: list[Any]  # tells the weights from any others

    def check(self) -> None:
        """Raises for whatever would be refused once the weights are there, but for the Hub's answer."""
        spec = self.variant.spec
        if self.options.merge and spec.train.method == "full":
            raise InputError("This study tuned every weight, so there is nothing to merge. Leave out --merge.")
        if self._unsent():
            return
        refuse_used(self.folder)
        if self.options.llama_cpp:
            base = base_files.locate(self.variant, self.options.overrides)
            if base is None:
                raise missing_base(spec)
            conversion.refuse_unservable(self.options.llama_cpp, spec, base)

    def run(self, get_choice: Callable[[], Choice]) -> dict[str, Any]:
        """Writes the folder, and uploads it if asked. If only the upload failed last time, it is not written again.

        `get_choice` may take hours, so it is called after every check.
        """
        self.check()
        if not self.options.push_to_hub:
            result, _ = self._write(get_choice(), name=self.folder.name)
            return result | {"pushed_to": None}
        repository = hub.open_repository(self.options.push_to_hub, self.options.public)
        marker = self.folder / _UNSENT_FILE
        unsent = self._unsent()
        if unsent is None:
            result, written = self._write(get_choice(), name=repository)
            unsent = _Unsent(asked=self._asked, result=result, files=written.shared_files, card=written.shared_card)
            marker.write_text(json.dumps(dataclasses.asdict(unsent)), encoding="utf-8")
        hub.upload(repository, self.options.public, self.folder, unsent.files, unsent.card)
        marker.unlink()
        return unsent.result | {"pushed_to": repository}

    @property
    def _asked(self) -> list[Any]:
        options = self.options
        return [*self.model, options.merge, options.llama_cpp and options.quantization, options.push_to_hub]

    def _unsent(self) -> _Unsent | None:
        marker = self.folder / _UNSENT_FILE
        if not marker.is_file():
            return None
        stored = json.loads(marker.read_bytes())
        if stored["asked"] != self._asked:
            return None
        return _Unsent(**stored)

    def _write(self, choice: Choice, name: str) -> tuple[dict[str, Any], Written]:
        """Writes the folder, which the card's code calls `name`."""
        overrides = self.options.overrides
        set_up = functools.partial(
            set_up_for_exporting, self.variant, overrides, _say, has_just_trained=bool(choice.final)
        )
        with staged(self.folder) as stage:
            request = Request(
                choice=choice,
                folder=stage.files,
                scratch=stage.scratch,
                name=name,
                base=base_files.locate(self.variant, overrides),
                options=self.options,
                set_up=functools.cache(set_up),
                say=_say,
            )
            written = write_folder(request)
        return result_of(choice, written.exported, self.folder, self.options), written


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
