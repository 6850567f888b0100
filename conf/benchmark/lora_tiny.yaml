# SmolLM2-135M learns to answer as GSM8K does: the tiny variant of llama2_70b_lora.
defaults:
  - /data: gsm8k
  - _self_

workload:
  _target_: trainbench.workloads.lora.Lora
  vocabulary: 49152
  hidden: 576
  ffn: 1536
  layers: 30
  heads: 9
  kv_heads: 3
  tied: true
  rope: {rope_type: default, rope_theta: 100000}
  norm_eps: 1e-5
  bos: 0
  eos: 0
  sequence: 128
  eval_sequences: 6
  rank: 16
  alpha: 32
  dropout: 0  # so that the loss does not depend on the number of ranks

target: {metric: loss, value: 1.6, direction: min}
eval_every: 4
max_steps: 100
runs: 3

global_batch_size: 2
optimizer:
  lr: 2e-3
  betas: [0.9, 0.999]
  weight_decay: 1e-4
  clip: 0.3
deepspeed:
  zero: 2
  precision: fp32
