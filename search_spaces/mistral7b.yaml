# QLoRA on Mistral 7B and a slice of UltraChat. Each trial runs across all your GPUs.
#   sweeper run search_spaces/mistral7b.yaml
# For your own conversations, add: --set data.train=chats.jsonl
model:
  name: mistralai/Mistral-7B-v0.1
  quantization: nf4
  double_quant: true

data:
  train: {hub: HuggingFaceH4/ultrachat_200k, split: "train_sft[:10000]"}
  eval: 0.05
  max_length: 2048   # a longer chat keeps the whole turns that fit

search:
  learning_rate: {low: 5e-5, high: 2e-3, log: true}
  weight_decay: {low: 0.0, high: 0.1}
  lora_r: [8, 16, 32, 64]
  batch_size: [8, 16, 32]   # examples in one optimiser step, over all GPUs

sweep:
  trials: 24

resources:
  devices: gpu
  devices_per_trial: all    # with 1, trials run in parallel, one on each GPU
