"""Builds tiny models in the files that transformers 4 wrote, as most published ones are, and loads with it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import tiny
from tests.support.commands import ROOT

TRANSFORMERS_4 = ROOT / ".transformers-4"
TURNS = (
    "{% for turn in messages %}{{ turn.role + ': ' + turn.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama": {"rope_theta": 5e5, "rope_scaling": SCALING | {"original_max_position_embeddings": 64}},
    "qwen2": {"rope_theta": 1e6},
    "gemma2": {"rope_theta": 1e4, "final_logit_softcapping": 30.0, "attn_logit_softcapping": None},
}
LOADER = """
import json, sys
import torch, transformers

loaded = {"version": transformers.__version__}
for folder, (messages, text) in json.load(sys.stdin).items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")["input_ids"]
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
    plain = tokenizer(text)["input_ids"]
    loaded[folder] = {"chat": ids[0].tolist(), "plain": plain, "loss": loss, "pad": tokenizer.pad_token_id}
print(json.dumps(loaded))
"""


def build(kind, folder):
    import torch
    import transformers

    folder.mkdir()
    tokenizer, settings = _tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    _write(folder / "special_tokens_map.json", names)
    _write(folder / "tokenizer_config.json", names | settings | {"name_or_path": "/home/author/checkpoint"})
    if kind == "gemma2":
        (folder / "tokenizer.model").write_bytes(b"Only converters read this file.")

    ids = {"vocab_size": tokenizer.get_vocab_size(), "pad_token_id": None, "bos_token_id": 2, "eos_token_id": 1}
    config = {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"], "torch_dtype": "float32"}
    config |= SIZES | ids | CONFIGS[kind] | {"tie_word_embeddings": kind == "gemma2", "transformers_version": "4.45.0"}
    _write(folder / "config.json", config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    _write(folder / "config.json", config | {"_name_or_path": "/home/author/checkpoint"})
    _write(folder / "generation_config.json", {"bos_token_id": 2, "eos_token_id": 1, "do_sample": True, "top_k": 20})
    _write(folder / "trainer_state.json", {"note": "The author's own, and no part of the model."})
    return str(folder)


def _tokenizer(kind):
    """Returns a tokenizer and its config.

    Qwen's has a token that version 5 never makes, and Gemma's names no class and leaves its BOS to a default.
    """
    import transformers
    from tokenizers import Tokenizer

    if kind == "gemma2":
        pieces = ["<pad>", "</s>", "<s>", "<unk>", "<mask>", "▁", *map(chr, range(33, 127)), "is"]
        names = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
        vocab = {piece: number for number, piece in enumerate(pieces)}
        tokenizer = transformers.GemmaTokenizer(vocab=vocab, merges=[("i", "s")], **names).backend_tokenizer
        return tokenizer, {"chat_template": TURNS}
    tokenizer = tiny.build_tokenizer("mistral" if kind == "llama" else "gpt2").backend_tokenizer
    if kind == "llama":
        return tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}
    pipeline = json.loads(tokenizer.to_str())
    pipeline["model"]["vocab"]["Ġ7"] = tokenizer.get_vocab_size()
    pipeline["model"]["merges"].append(["Ġ", "7"])
    special = {str(token["id"]): {"content": token["content"], "special": True} for token in pipeline["added_tokens"]}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": special, "chat_template": TURNS}
    return Tokenizer.from_str(json.dumps(pipeline)), settings | {"unk_token": None, "pad_token": "<pad>"}


def _write(file, content):
    Path(file).write_text(json.dumps(content))


def load_with_transformers_4(asked):
    """Returns, for each folder's messages and text, their token ids, the loss of the messages, and the pad token."""
    assert TRANSFORMERS_4.exists(), "make test-exports installs transformers 4"
    variables = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    printed = subprocess.check_output([sys.executable, "-c", LOADER], input=json.dumps(asked), env=variables, text=True)
    loaded = json.loads(printed.splitlines()[-1])
    assert loaded.pop("version").startswith("4.57.")
    return loaded
