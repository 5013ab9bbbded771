# Maths word problems by GRPO, for a GPU: the model is rewarded for right results, and is shown no worked solution.
# These ranges are usual starting points. They have not been measured on a GPU, so try `run --smoke` first.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  quantization: none   # it fits, and 4-bit weights generate more slowly

data:
  train: {hub: openai/gsm8k, config: main, split: train}   # question, and an answer that ends with "#### 72"
  eval: 0.07
  max_train_examples: 2048
  format: chat   # so reward functions get messages
  system: 'Reason step by step, and put the final answer in \boxed{}.'

metrics:
  solved: {kind: math}
  boxed: {reward: gsm8k_rewards.py:boxed}

train:
  objective: grpo
  rewards: {solved: 1, boxed: 0.1}

search:
  learning_rate: {low: 3e-6, high: 2e-4, log: true}
  temperature: {low: 0.6, high: 1.2}
  group_size: [4, 8, 16]
  batch_size: [8, 16]   # prompts

sweep:
  budget: 4
  metric: solved   # the box helps training along, but is not what is wanted
  generation: {max_new_tokens: 512, max_examples: 512}   # 512 answers give a score to within about four points
