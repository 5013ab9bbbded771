# Full fine-tuning of Mistral 7B under DeepSpeed ZeRO-3, with a custom chat template. It needs the deepspeed extra.
model:
  name: mistralai/Mistral-7B-v0.1
  added_tokens: ["<|system|>", "<|user|>", "<|assistant|>"]   # remove this to spell them with existing tokens
  chat_template: |-
    {% for message in messages %}<|{{ message.role }}|>
    {{ message.content }}{{ eos_token if message.role == 'assistant' }}
    {% endfor %}{% if add_generation_prompt %}<|assistant|>
    {% endif %}

data:
  train: {hub: stingning/ultrachat, split: "train[:20000]"}   # `data` is a list of alternating strings
  eval: 0.1
  max_length: 2048

train:
  method: full

search:
  learning_rate: {low: 2e-6, high: 5e-5, log: true}
  weight_decay: {low: 0.0, high: 0.1}
  batch_size: [32, 64]

sweep:
  trials: 8
  keep_top: 1

resources:
  devices: gpu
  devices_per_trial: all
  strategy: zero3
  offload: none   # `optimizer` moves the optimiser's state to host memory, and `all` moves the weights too
  packing: true
