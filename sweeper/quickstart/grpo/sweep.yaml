# A first sweep by reward: a small model learns to get little sums right, and to say so briefly.
# It uses a GPU if there is one, and otherwise takes under half an hour on two cores.
study: sums

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: none

data:
  train: sums.jsonl   # 400 made-up questions and their results, from model-written templates
  eval: 0.25
  max_train_examples: 96

metrics:
  solved: {kind: math}
  brief: {reward: rewards.py:brief}

train:
  objective: grpo
  rewards: {solved: 1, brief: 0.2}
  batch_size: 4   # prompts in a step, each with a group of 8 answers

search:
  learning_rate: {low: 1e-4, high: 1e-3, log: true}
  temperature: [0.7, 1.0]

sweep:
  budget: 2   # full trials' worth of training
  evaluate_at: [0.33]
  generation: {max_new_tokens: 32}
