# MLPerf's large language model: Llama 3.1 405B learns another tokenizer's text. Meant for 576 GPUs
# of 80 GB or more; never run in full.
defaults:
  - /data: c4_mixtral
  - _self_

name: llama31_405b
ruleset: 6.0.0
parameters: 402699272192
workload:
  _target_: trainbench.workloads.llama.Llama
  vocabulary: 32000
  hidden: 16384
  ffn: 53248
  layers: 126
  heads: 128
  kv_heads: 8
  rope:
    rope_type: llama3
    rope_theta: 500000
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
  norm_eps: 1e-5
  checkpoint: checkpoint
  sequence: 8192
  eval_sequences: 5760
  train_files: [c4-train.en_6_text_document, c4-train.en_7_text_document]
  eval_file: c4-validation-91205-samples.en_text_document

target: {metric: log perplexity, value: 5.6, direction: min}
eval_every: 18432
max_steps: 1200000
runs: 3

# The rules scale the rate up with the batch size, and the steps down.
global_batch_size: 1152
optimizer:
  lr: 8e-5
  end_lr: 8e-7
  eps: 1e-5
  decay_vectors: false
  warmup_steps: 8000
  decay_steps: 1192000
  timing: nemo
deepspeed:
  zero: 3
  precision: bf16
  max_micro_batch: 1
  partitioned: true
  recompute: true
  tensor_parallel: 8
  extra: {data_types: {grad_accum_dtype: fp32}}
