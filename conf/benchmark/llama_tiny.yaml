# A byte-level Llama on Shakespeare. A run takes about 140 steps: seconds on a CPU.
defaults:
  - /data: shakespeare
  - _self_

workload:
  _target_: trainbench.workloads.llama.Llama
  vocabulary: 256
  hidden: 64
  ffn: 192
  layers: 2
  heads: 4
  kv_heads: 2
  sequence: 64
  eval_sequences: 128

target: {metric: loss, value: 2.4, direction: min}
eval_every: 320
max_steps: 1000
runs: 10
division: closed

global_batch_size: 32
optimizer:
  lr: 2e-3
  warmup_steps: 100
deepspeed:
  zero: 2
  precision: fp32
