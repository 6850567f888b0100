# MLPerf's small mixture of experts, from random weights. Meant for 8 GPUs of 80 GB; never run in
# full.
defaults:
  - /data: c4_llama
  - _self_

name: gpt_oss_20b
ruleset: 6.0.0
parameters: 20488418112
workload:
  _target_: trainbench.workloads.gpt_oss.GptOss
  vocabulary: 128256
  hidden: 2880
  ffn: 2880
  layers: 24
  heads: 64
  kv_heads: 8
  head_dim: 64
  window: 129  # the query's own position and the 128 before it
  experts: 32
  top_k: 4
  attention: flex_attention
  rope: {rope_type: default, rope_theta: 150000}
  norm_eps: 1e-6
  init_std: 0.008
  scaled_init: true
  sequence: 8192
  eval_sequences: 1024
  train_files: [c4-train.en_6_text_document]
  eval_file: c4-validation-91205-samples.en_text_document
  shuffle_eval: true
  separator: 128001

target: {metric: log perplexity, value: 3.34, direction: min}
eval_every: 12288
max_steps: 1200000
runs: 10

# The recipe of the official RCP at this batch size.
global_batch_size: 16
optimizer:
  lr: 4e-4
  end_lr: 4e-5
  eps: 1e-5
  decay_vectors: false
  warmup_steps: 128
  decay_steps: 1199872
  timing: megatron
deepspeed:
  zero: 3
  precision: bf16
  max_micro_batch: 1
  partitioned: true
  recompute: true
