# A reward model, which gives a conversation one score. An encoder takes the same spec.
model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  train: {hub: HuggingFaceH4/ultrafeedback_binarized, split: "train_prefs[:20000]"}
  eval: 0.05

train:
  objective: reward

search:
  learning_rate: {low: 2e-5, high: 1e-3, log: true}
  lora_r: [8, 16, 32]
  batch_size: [16, 32, 64]

sweep:
  budget: 6
