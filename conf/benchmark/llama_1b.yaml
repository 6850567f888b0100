# The shape of Llama 3.2 1B, on Shakespeare's bytes. It takes about 50 GB on one GPU.
defaults:
  - /data: shakespeare
  - _self_

workload:
  _target_: trainbench.workloads.llama.Llama
  vocabulary: 128256
  hidden: 2048
  ffn: 8192
  layers: 16
  heads: 32
  kv_heads: 8
  tied: true
  sequence: 2048
  eval_sequences: 16

target: {metric: loss, value: 2.5, direction: min}
eval_every: 320
max_steps: 300
runs: 3
division: open  # there is no RCP table for it

global_batch_size: 32
optimizer:
  lr: 3e-4
  warmup_steps: 20
deepspeed:
  zero: 2
  precision: bf16
  max_micro_batch: 8
compile: true
