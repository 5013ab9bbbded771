# Text-to-SQL, ranked by a custom scorer. A loss on unrelated text shows how much the model forgets.
model:
  name: Qwen/Qwen2.5-Coder-1.5B-Instruct

data:
  train: samples/sql.jsonl   # a few rows that show the format: point this at your own file
  format: chat   # makes chats even if you name a model that has no chat template
  template:
    prompt: "{{ schema }}\n\nWrite one SQLite query: {{ question }}"
    completion: "{{ query }}"

metrics:
  same_rows: {scorer: sql_checks.py:same_rows, direction: maximize}
  valid_sql: {scorer: sql_checks.py:valid_sql}
  general_loss: {kind: loss, data: samples/general.txt}

train:
  epochs: 2

search:
  learning_rate: {low: 5e-5, high: 2e-3, log: true}
  lora_r: [8, 16, 32]
  batch_size: [8, 16]

sweep:
  budget: 6
  metric: same_rows
