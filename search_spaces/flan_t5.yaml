# LoRA on an encoder-decoder quantised to int8, ranked by the ROUGE score of the text that it generates.
model:
  name: google/flan-t5-xl
  quantization: int8
  dtype: auto   # bf16 or fp32; T5 overflows in fp16, which is refused

data:
  train: samples/summaries_train.csv   # a few rows that show the format: point these at your own files
  eval: samples/summaries_validation.csv
  template:
    prompt: "{{ prompt }} {{ input_text }}"
    completion: "{{ output_text }}"

train:
  target_modules: [q, v]
  epochs: 3

search:
  learning_rate: {low: 1e-4, high: 3e-3, log: true}
  lora_r: [8, 16, 32]
  batch_size: [8, 16]

sweep:
  trials: 12
  metric: rougeL
