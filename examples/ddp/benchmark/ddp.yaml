# trainbench run --config-dir examples/ddp benchmark=ddp
defaults:
  - /data: shakespeare
  - _self_

command:
  run: python train.py
  time_limit_s: 600
target: {metric: loss, value: 2.8, direction: min}
global_batch_size: 512
runs: 3
division: open
