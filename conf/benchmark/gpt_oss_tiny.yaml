# A byte-level GPT-OSS on Shakespeare: the tiny variant of gpt_oss_20b.
defaults:
  - /data: shakespeare
  - _self_

workload:
  _target_: trainbench.workloads.gpt_oss.GptOss
  vocabulary: 256
  hidden: 64
  ffn: 64
  layers: 2
  heads: 4
  kv_heads: 2
  head_dim: 16
  window: 16
  experts: 4
  top_k: 2
  sequence: 64
  eval_sequences: 128
  rope: {rope_type: default, rope_theta: 10000}

target: {metric: loss, value: 2.4, direction: min}
eval_every: 160
max_steps: 1000
runs: 5

global_batch_size: 32
optimizer:
  lr: 3e-3
  warmup_steps: 60
  decay_vectors: false
deepspeed:
  zero: 2
  precision: fp32
