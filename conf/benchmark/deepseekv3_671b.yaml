# MLPerf's large mixture of experts, from a checkpoint. Meant for 512 GPUs of 80 GB or more; never
# run in full.
defaults:
  - /data: c4_deepseek
  - _self_

name: deepseekv3_671b
ruleset: 6.0.0
parameters: 682636472320  # 671,026,404,352 and the layer that predicts a second token
workload:
  _target_: trainbench.workloads.deepseek.DeepSeek
  vocabulary: 129280
  hidden: 7168
  ffn: 18432
  layers: 61
  dense_layers: 3
  heads: 128
  kv_heads: 128
  q_rank: 1536
  kv_rank: 512
  head_dim: 128
  rope_dim: 64
  experts: 256
  expert_ffn: 2048
  top_k: 8
  groups: 8
  top_groups: 4
  rope:
    rope_type: yarn
    rope_theta: 10000
    factor: 40.0
    beta_fast: 32.0
    beta_slow: 1.0
    mscale: 1.0
    mscale_all_dim: 1.0
    original_max_position_embeddings: 4096
  balance_weight: 0.01
  bias_rate: 1e-3
  second_token_weight: 0.1
  checkpoint: checkpoint
  sequence: 4096
  eval_sequences: 1024
  train_files: [c4-train.en_6_text_document]
  eval_file: c4-validation-91205-samples.en_text_document
  shuffle_eval: true
  resample_eval: true

target: {metric: log perplexity, value: 3.6, direction: min}
eval_every: 1  # every step
max_steps: 100
runs: 3

# The rules scale the rate with the square root of the batch size.
global_batch_size: 16384
optimizer:
  lr: 2.4e-5
  end_lr: 1e-8
  decay_vectors: false
  warmup_steps: 4
  decay_steps: 11996
  timing: megatron
deepspeed:
  zero: 3
  precision: bf16
  max_micro_batch: 1
  partitioned: true
  recompute: true
  expert_parallel: 64
  extra: {data_types: {grad_accum_dtype: fp32}}
