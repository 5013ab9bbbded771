"""Tiny models of current architectures, with random weights.

A text layer that is quantised takes a multiple of 64 inputs. With AVX-512, plain bitsandbytes, which gives the tests'
expected scores, gets other widths wrong.
"""

import json
from pathlib import Path

from tests.support import tiny

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 1e4}
CONFIGS = {
    "qwen3": TEXT,
    "olmo3": TEXT | WINDOW,
    "cohere2": TEXT | WINDOW | {"logit_scale": 0.5},
    "gemma2": TEXT | WINDOW | {"final_logit_softcapping": 4.0},
    "phi3": TEXT | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18},
    "gemma3": {"text_config": TEXT | WINDOW, "vision_config": VISION | {"image_size": 32, "patch_size": 8}},
    "gemma4": {
        "text_config": TEXT | WINDOW | {"global_head_dim": 32, "hidden_size_per_layer_input": 64},
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 16},
    },
    "mixtral": TEXT | EXPERTS,
    "qwen3_moe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": TEXT | WINDOW | EXPERTS,
    "llama4_text": TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "falcon_h1": TEXT | {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "nemotron_h": {name: value for name, value in TEXT.items() if name != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
}


def build(kind, folder):
    import torch
    import transformers

    tokenizer, config = tiny.build_tokenizer("mistral"), dict(CONFIGS[kind])
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
    ids |= {"vocab_size_per_layer_input": len(tokenizer)} if kind == "gemma4" else {}
    config |= {"text_config": config["text_config"] | ids, "initializer_range": 0.1} if "text_config" in config else ids
    auto = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(kind, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


OWN_CODE = """
import torch
from transformers import GenerationMixin, LlamaConfig, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaPreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, labels=None, **more):
        found = self.model(input_ids, attention_mask, position_ids, past_key_values, use_cache=more.get("use_cache"))
        logits = self.lm_head(found.last_hidden_state.transpose(0, 1)).transpose(0, 1)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=found.past_key_values)
"""


def with_own_code(folder):
    """Like ChatGLM: it offers only `AutoModel`, and its output layer takes the positions before the examples."""
    folder = Path(tiny.build_model("llama", folder)).absolute()
    (folder / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return str(folder)


def quantized(method, folder):
    """A gpt-oss with experts in MXFP4, or a Qwen3 with linear layers in FP8, stored as their makers store them."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = Path(build("gpt_oss" if method == "mxfp4" else "qwen3", folder))
    weights = load_file(folder / "model.safetensors")
    for name, weight in list(weights.items()):
        if method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
        elif method == "fp8" and name.endswith("_proj.weight"):
            weights[name] = (weight * 8).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full((weight.shape[0] // 32, weight.shape[1] // 32), 1 / 8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    how = {"quant_method": method} | ({"weight_block_size": [32, 32]} if method == "fp8" else {})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": how}))
    return str(folder)
