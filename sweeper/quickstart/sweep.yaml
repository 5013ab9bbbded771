# A first sweep: teach a small model to turn cafe orders into kitchen tickets.
# It uses a GPU if there is one, and otherwise takes a few minutes on two cores.
study: quickstart

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4

data:
  train: orders.jsonl   # 120 made-up orders, from model-written templates

search:
  learning_rate: {low: 1e-4, high: 3e-3, log: true}
  weight_decay: {low: 0.0, high: 0.1}
  lora_r: [4, 8, 16]
  batch_size: [8, 16]

sweep:
  budget: 3   # full trials' worth of training; or device time, such as 10m
