# Full fine-tuning of Llama 3.1 8B, sharded with FSDP. The weights, gradients and Adam's state take about 120 GiB over
# all GPUs. The saved weights are gathered, and load with plain transformers.
model:
  name: meta-llama/Llama-3.1-8B-Instruct   # gated: accept its terms, then run `hf auth login`
  pad_token: <|finetune_right_pad_id|>
  attention: auto                          # PyTorch's sdpa, with its flash attention kernel

data:
  train: samples/llama3_rendered.jsonl   # a few rows that show the format: point this at your own file
  eval: 0.1
  add_special_tokens: false              # the text already holds its special tokens
  max_length: 4096

train:
  method: full
  lr_scheduler: cosine
  warmup_ratio: 0.03
  max_grad_norm: 1.0

search:
  learning_rate: {low: 2e-6, high: 5e-5, log: true}
  weight_decay: {low: 0.0, high: 0.1}
  batch_size: [32, 64]

sweep:
  trials: 8
  keep_top: 1   # each set of weights is 30 GiB

resources:
  devices: gpu
  devices_per_trial: all
  strategy: fsdp
  activation_checkpointing: true
