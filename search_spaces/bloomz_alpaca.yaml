# QLoRA on BLOOMZ with Alpaca rows (instruction, input, output), in English or Chinese. Only the output carries loss.
# Other methods:
#   plain LoRA        --set model.quantization=none      (or fp4, or int8)
#   full fine-tuning  --set model.quantization=none --set train.method=full --set search.lora_r=null
#                     --set "search.learning_rate={low: 5e-6, high: 1e-4, log: true}"
# GPT-2 takes the same spec: --set model.name=openai-community/gpt2
model:
  name: bigscience/bloomz-7b1-mt
  quantization: nf4

data:
  train: {hub: tatsu-lab/alpaca, split: "train[:20000]"}
  eval: 0.05
  format: alpaca
  max_length: 512   # the few longer rows are dropped

# target_modules stays all-linear, which includes BLOOM's fused query_key_value and GPT-2's Conv1D layers.
search:
  learning_rate: {low: 5e-5, high: 2e-3, log: true}
  lora_r: [8, 16, 32]
  batch_size: [16, 32, 64]

sweep:
  trials: 16

resources:
  profiler: false   # true writes trace-<rank>.json into each trial's folder
