# MLPerf's fine-tuning: Llama 2 70B learns to summarise. Meant for 8 GPUs of 80 GB; never run in
# full.
defaults:
  - /data: govreport
  - _self_

name: llama2_70b_lora
ruleset: 6.0.0
parameters: 69021212672  # of which 44,564,480 are trained
samples: [3901, 173]
workload:
  _target_: trainbench.workloads.lora.Lora
  vocabulary: 32000
  hidden: 8192
  ffn: 28672
  layers: 80
  heads: 64
  kv_heads: 8
  rope: {rope_type: default, rope_theta: 10000}
  norm_eps: 1e-5
  sequence: 8192
  eval_sequences: 173
  rank: 16
  alpha: 32
  dropout: 0.1

target: {metric: loss, value: 0.925, direction: min}
eval_every: 384
max_steps: 1024
runs: 10

# The recipe of the official RCP at this batch size.
global_batch_size: 8
optimizer:
  lr: 4e-4
  betas: [0.9, 0.999]
  weight_decay: 1e-4
  clip: 0.3
  decay_steps: 1024
  timing: megatron  # which is also that of Transformers' Trainer
deepspeed:
  zero: 3
  precision: bf16
  max_micro_batch: 1
  partitioned: true
  recompute: true
