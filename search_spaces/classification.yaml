# Full fine-tuning of a text classifier. For LoRA or QLoRA, remove `method` and multiply the learning rates by ten.
model:
  name: distilbert/distilbert-base-uncased

data:
  train: {hub: fancyzhx/ag_news, split: "train[:20000]"}   # has the columns text and label
  eval: 0.1   # a tenth of each label's rows
  max_length: 256

train:
  objective: classification
  method: full
  epochs: 2

search:
  learning_rate: {low: 1e-5, high: 3e-4, log: true}
  weight_decay: {low: 0.0, high: 0.1}
  batch_size: [16, 32, 64]

sweep:
  budget: 6
  metric: macro_f1   # or accuracy, or eval_loss
