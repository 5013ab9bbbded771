"""Prints a model's shape as JSON, from its config alone: `python -m sweeper.training.tools.shapes FOLDER [trust]`."""

import json
import sys
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from sweeper.spec.objectives import SFT

_ADAPTABLE = (torch.nn.Linear, Conv1D, torch.nn.Embedding)


def shape_of(folder: str, trust: bool) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    kind = getattr(transformers, f"AutoModelFor{SFT.heads[config.is_encoder_decoder]}")
    with torch.device("meta"):
        model = kind.from_config(config, trust_remote_code=trust)
    head, text = model.get_output_embeddings(), config.get_text_config()
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "linears": {
            name: list(module.weight.shape)[:: 1 if isinstance(module, Conv1D) else -1]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        },
        "adaptable": [name for name, module in model.named_modules() if isinstance(module, _ADAPTABLE)],
        "blocks": [name for name, module in model.named_modules() if name and not isinstance(module, _ADAPTABLE)],
        "hidden": model.get_input_embeddings().weight.shape[1],
        "vocabulary": head.weight.shape[0],
        "layers": text.num_hidden_layers * (2 if config.is_encoder_decoder else 1),
        "heads": text.num_attention_heads,
        "encoder_decoder": config.is_encoder_decoder,
        # Written out in Python, this activation keeps each of its intermediate results.
        "unfused_activation": "gelu_new" in config.to_dict().values(),
        "attention_dropout": bool(getattr(text, "attn_pdrop", 0) or getattr(text, "attention_dropout", 0)),
    }


if __name__ == "__main__":
    print(json.dumps(shape_of(sys.argv[1], "trust" in sys.argv[2:])))
