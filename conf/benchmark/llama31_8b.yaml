# MLPerf's small language model, from random weights. Meant for 8 GPUs of 80 GB; never run in full.
defaults:
  - /data: c4_llama
  - _self_

name: llama31_8b
ruleset: 6.0.0
parameters: 8030261248
workload:
  _target_: trainbench.workloads.llama.Llama
  vocabulary: 128256
  hidden: 4096
  ffn: 14336
  layers: 32
  heads: 32
  kv_heads: 8
  rope:
    rope_type: llama3
    rope_theta: 500000
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
  norm_eps: 1e-5
  scaled_init: true
  sequence: 8192
  eval_sequences: 1024
  train_files: [c4-train.en_6_text_document]
  eval_file: c4-validation-91205-samples.en_text_document
  shuffle_eval: true

target: {metric: log perplexity, value: 3.3, direction: min}
eval_every: 12288
max_steps: 1200000
runs: 10

# The recipe of the official RCP at this batch size.
global_batch_size: 32
optimizer:
  lr: 8e-4
  end_lr: 8e-5
  eps: 1e-5
  decay_vectors: false
  warmup_steps: 128
  decay_steps: 1199872
  timing: nemo
deepspeed:
  zero: 3
  precision: bf16
  max_micro_batch: 1
  partitioned: true
  recompute: true
