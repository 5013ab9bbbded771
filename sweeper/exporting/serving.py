"""Gives the command that serves an export."""

import shlex
import shutil
from pathlib import Path

from sweeper.exporting.choice import Choice
from sweeper.exporting.interface import Exported
from sweeper.spec.inputs.adapters import read_config

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that --max-lora-rank takes


def next_command(choice: Choice, exported: Exported, folder: Path, server: Path | None) -> str:
    """`server` is llama.cpp's, for a GGUF file."""
    usage = exported.usage
    model, _ = choice.variant.spec.built_in()
    if exported.served and server:
        program = server.name if shutil.which(server.name) == str(server) else _as_typed(server)
        return shlex.join([program, "--model", _as_typed(folder / exported.served.file)])
    if usage.head or usage.encoder_decoder:  # no chat server takes it, and its card has the code that does
        return shlex.join(["cat", _as_typed(folder / "README.md")])
    if usage.is_adapter:
        command = ["vllm", "serve", model.name, *_adapter_options(choice, exported, folder)]
    else:
        command = ["vllm", "serve", _as_typed(folder), "--served-model-name", "tuned"]
    if exported.merged and exported.merged.widened_because:
        command += ["--dtype", "float32"]
    if model.trust_remote_code:
        command.append("--trust-remote-code")
    return shlex.join([*command, "--host", "127.0.0.1"])


def _adapter_options(choice: Choice, exported: Exported, folder: Path) -> list[str]:
    model, _ = choice.variant.spec.built_in()
    rank = read_config(choice.weights)["r"]
    most_rank = next((most for most in _VLLM_RANKS if most >= rank), rank)
    options = ["--enable-lora", "--max-lora-rank", str(most_rank), "--lora-modules", f"tuned={_as_typed(folder)}"]
    if not model.name.startswith("/"):
        options += ["--revision", str(choice.variant.model_commit)]
    if model.quantization == "nf4":  # the only one that vLLM makes as it loads
        options += ["--quantization", "bitsandbytes"]
    if exported.usage.chat and exported.usage.has_new_template:
        options += ["--chat-template", _as_typed(folder / "chat_template.jinja")]
    return options


def _as_typed(path: Path) -> str:
    """Returns the path from the working directory if it lies there. It never looks like a Hub id or an option."""
    if path.is_relative_to(Path.cwd()):
        return f"./{path.relative_to(Path.cwd())}"
    return str(path)
