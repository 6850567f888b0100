# The defaults of a benchmark that names a `model`: any causal language model, from random weights.
# Without a `text` of its own, it learns Shakespeare's bytes.
defaults:
  - /data: shakespeare
  - _self_

target: {metric: loss, value: 2.5, direction: min}
eval_every: 320
max_steps: 10000
runs: 3

global_batch_size: 32
optimizer:
  lr: 3e-4
  warmup_steps: 20
deepspeed:
  zero: 2
  precision: bf16
  max_micro_batch: 1
  partitioned: true
