# trainbench run --config-dir examples/own_workload benchmark=next_byte
defaults:
  - /data: shakespeare
  - _self_

workload:
  _target_: next_byte.NextByte
  context: 4
  hidden: 128

target: {metric: accuracy, value: 0.33, direction: max}
eval_every: 2560
max_steps: 1000
runs: 3

global_batch_size: 256
optimizer: {lr: 1e-2}
deepspeed: {zero: 1}
