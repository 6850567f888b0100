# A byte-level DeepSeek-V3 on Shakespeare: the tiny variant of deepseekv3_671b.
defaults:
  - /data: shakespeare
  - _self_

workload:
  _target_: trainbench.workloads.deepseek.DeepSeek
  vocabulary: 256
  hidden: 64
  ffn: 128
  layers: 2
  dense_layers: 1
  heads: 2
  kv_heads: 2
  q_rank: 32
  kv_rank: 32
  head_dim: 16
  rope_dim: 8
  experts: 8
  expert_ffn: 32
  top_k: 2
  groups: 2
  top_groups: 1
  sequence: 64
  eval_sequences: 128

target: {metric: loss, value: 2.4, direction: min}
eval_every: 160
max_steps: 1000
runs: 3

global_batch_size: 32
optimizer:
  lr: 3e-3
  warmup_steps: 60
  decay_vectors: false
deepspeed:
  zero: 2
  precision: fp32
