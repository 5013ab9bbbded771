"""The llama.cpp that `make llama-cpp` installs, a server as a user starts it, and a tiny model that it can convert."""

import contextlib
import json
import random
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.support import tiny
from tests.support.commands import ROOT, wait_for

FOLDER = ROOT / ".llama.cpp"


def build_model(folder):
    """Has a SentencePiece vocabulary, as Llama 2 has. The converter knows only the published ones of other kinds."""
    import sentencepiece
    import torch
    import transformers

    folder.mkdir()
    rng = random.Random(0)
    texts = [f"{tiny.sentence(rng)}. Is the gate open? It is. Be brief, user and assistant." for _ in range(50)]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}  # the least that K-quants take
    config = transformers.LlamaConfig(vocab_size=400, num_attention_heads=4, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def server(file, *options):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = f"{folder}/llama.sock"
        command = [FOLDER / "bin/llama-server", "--model", file, "--host", socket, "--offline", "--no-webui"]
        command += ["--threads", "1", *options]
        client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://llama", timeout=120)

        def is_ready():
            assert process.poll() is None
            return Path(socket).exists() and client.get("/health").is_success

        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, client:
            try:
                wait_for(is_ready)
                yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
            finally:
                process.kill()


def programs_at_work():
    """The command lines that name a file under the current folder, and one of llama.cpp's programs."""
    lines = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    return [line for line in lines if f"{Path.cwd()}/" in line and f"{FOLDER}/bin/" in line]
