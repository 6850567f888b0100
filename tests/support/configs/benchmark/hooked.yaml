defaults:
  - /data: shakespeare
  - _self_

workload: {_target_: hooked.Hooked, sharded: true}
target: {value: 0, direction: min}
eval_epochs: 0.1
max_steps: 8
runs: 3
global_batch_size: 8
optimizer: {name: adagrad, lr: 0.1, eps: 0.5, clip: 0, weight_decay: 0}
