# Maths word problems, ranked by whether the final answer is right. The reasoning before it may be worded in any way.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: {hub: openai/gsm8k, config: main, split: train}   # question, and an answer that ends with "#### 72"
  eval: 0.07
  format: chat   # makes chats even if you name a model that has no chat template

metrics:
  solved: {kind: math}   # "#### $1,000" equals "#### 1000.0", and 1/2 equals 0.5

search:
  learning_rate: {low: 5e-5, high: 2e-3, log: true}
  lora_r: [8, 16, 32]
  batch_size: [16, 32]

sweep:
  budget: 6
  metric: solved
  generation: {max_examples: 512}   # 512 answers give a score to within about four points
