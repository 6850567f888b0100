# DLRM-DCNv2 on Criteo. The tables and their Adagrad state take 209 GB, spread over the ranks.
defaults:
  - /data: criteo
  - _self_

name: dlrm_dcnv2
ruleset: 6.0.0
parameters: 26151671809
samples: [4195197692, 89137319]
workload:
  _target_: trainbench.workloads.dlrm.Dlrm
  days: 24
  dense_features: 13
  table_rows: [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282,
    10, 2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
  ids_per_table: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
  bottom: [512, 256, 128]
  cross_layers: 3
  cross_rank: 512
  top: [1024, 1024, 512, 256]

target: {metric: AUC, value: 0.80275, direction: max}
eval_epochs: 0.05
max_epochs: 1
max_steps: 4195197692  # an epoch at a batch size of 1, so that only max_epochs ends a run
division: closed

global_batch_size: 65536
optimizer:
  name: adagrad
  lr: 0.004
  eps: 1e-8
  weight_decay: 0
  clip: 0
deepspeed:
  zero: 1
  precision: fp32
