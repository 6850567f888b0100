# trainbench run --config-dir examples/transformers_trainer benchmark=trainer
# Transformers' Trainer needs the package `accelerate`.
defaults:
  - /data: shakespeare
  - _self_

command:
  run: python train.py
  time_limit_s: 600
target: {metric: loss, value: 2.8, direction: min}
global_batch_size: 32
runs: 3
division: open
