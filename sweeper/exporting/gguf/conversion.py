"""Runs llama.cpp's converter and its quantiser, and finds out early whether they can take a model."""

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sweeper.errors import InputError, RunError
from sweeper.exporting.gguf import programs, quantizations
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import Spec

INSTEAD = "Leave out --format gguf, and serve the model with vLLM or transformers."
_NOT_READ = (".safetensors", ".bin", ".index.json", ".md")  # for the vocabulary alone


def refuse_unservable(llama_cpp: LlamaCpp, spec: Spec, base: ModelFiles) -> None:
    """Refuses what llama.cpp cannot serve. It converts the base's vocabulary alone, which takes seconds."""
    model, _ = spec.built_in()
    if spec.train.task.has_head:
        raise InputError(f"llama.cpp cannot serve the head that objective: {spec.train.objective} trains. {INSTEAD}")
    if base.encoder_decoder:
        raise InputError(f"{model.name} is an encoder-decoder, which llama-server cannot serve. {INSTEAD}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder = _without_weights(base, scratch / "model")
        try:
            _run_converter(llama_cpp, spec, folder, scratch / "vocabulary.gguf", "--vocab-only", "--outtype=f16")
        except RunError as error:
            raise InputError(
                f"This llama.cpp cannot convert {model.name}. {error}\n  A newer one may know the model. {INSTEAD}"
            ) from None


def _without_weights(base: ModelFiles, folder: Path) -> Path:
    """Fills the folder with the base's small files, as an export will have them: its weights are never quantised."""
    folder.mkdir()
    for file in base.path.iterdir():
        if file.is_file() and file.name != "config.json" and not file.name.endswith(_NOT_READ):
            (folder / file.name).symlink_to(file)
    config = {name: value for name, value in base.config.items() if name != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def convert(llama_cpp: LlamaCpp, spec: Spec, folder: Path, dtype: str, into: Path) -> None:
    """Writes the model in `folder` as a GGUF file with the very same weights."""
    _run_converter(
        llama_cpp, spec, folder, into, f"--outtype={quantizations.OF_DTYPE[dtype]}", f"--model-name={spec.study}"
    )


def _run_converter(llama_cpp: LlamaCpp, spec: Spec, folder: Path, into: Path, *options: str) -> None:
    """`folder` is one of our own, and may lose files."""
    model, _ = spec.built_in()
    if not model.trust_remote_code:  # for some architectures, the converter runs a tokenizer's code unasked
        for file in folder.glob("*.py"):
            file.unlink()
    command: list[str | Path] = [sys.executable, llama_cpp.converter, folder, f"--outfile={into}", *options]
    programs.run(command, into.with_name("converter.log"), "Its converter")


def quantize(
    llama_cpp: LlamaCpp, exact: Path, quantization: str, metadata: Mapping[str, bool | int], into: Path
) -> None:
    """Writes the file `exact` in that type, with `metadata` in place of what the converter guessed."""
    options = []
    for key, value in metadata.items():
        options += ["--override-kv", f"{key}={type(value).__name__}:{str(value).lower()}"]
    command: list[str | Path] = [llama_cpp.quantizer, *options, exact, into, quantization]
    programs.run(command, exact.with_name("quantizer.log"), "llama-quantize")
