# DPO on preference pairs, ranked by how often the chosen answer gains more than the rejected one.
# To continue from a supervised winner: --set model.adapter=FOLDER
model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: {hub: HuggingFaceH4/ultrafeedback_binarized, split: "train_prefs[:10000]"}
  eval: 0.05

train:
  objective: dpo

search:
  learning_rate: {low: 1e-5, high: 5e-4, log: true}
  beta: {low: 0.01, high: 0.5, log: true}
  batch_size: [16, 32]

sweep:
  budget: 6
