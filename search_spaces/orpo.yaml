# ORPO: supervised fine-tuning and preference training in one run, from a base model.
model:
  name: Qwen/Qwen2.5-1.5B

data:
  train: {hub: HuggingFaceH4/ultrafeedback_binarized, split: "train_prefs[:10000]"}
  eval: 0.05

train:
  objective: orpo

search:
  learning_rate: {low: 5e-5, high: 1e-3, log: true}
  beta: {low: 0.05, high: 1.0, log: true}
  batch_size: [16, 32]

sweep:
  budget: 6
