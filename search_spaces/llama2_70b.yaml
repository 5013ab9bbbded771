# QLoRA on Llama 2 70B with a whole 4-bit copy on each of 8 GPUs. The weights alone take about 35 GiB on each GPU.
model:
  name: meta-llama/Llama-2-70b-hf   # gated: accept its terms, then run `hf auth login`
  quantization: nf4
  double_quant: true
  dtype: bf16

data:
  train: {hub: timdettmers/openassistant-guanaco}   # one `text` column; every token carries loss
  eval: 0.05
  max_length: 1024

train:
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  lora_alpha: 16
  lora_dropout: 0.05
  max_grad_norm: 0.3

search:
  learning_rate: {low: 3e-5, high: 6e-4, log: true}
  lora_r: [16, 64]
  batch_size: [16, 32]
  epochs: [1, 2, 3]   # with epochs searched, only divergence stops a trial early

sweep:
  trials: 12

resources:
  devices: [0, 1, 2, 3, 4, 5, 6, 7]
  devices_per_trial: all
  strategy: ddp
