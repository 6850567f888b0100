# R-GAT on IGBH-Full: the topics of papers. The nodes divide 1.1 TB of features among them.
defaults:
  - /data: igbh
  - _self_

name: rgat
ruleset: 5.1.0
parameters: 13115303
samples: [94605581, 788379]
workload:
  _target_: trainbench.workloads.rgat.Rgat
  relations:
    - paper__cites__paper
    - paper__written_by__author
    - author__affiliated_to__institute
    - paper__topic__fos
    - author__rev_written_by__paper
    - institute__rev_affiliated_to__author
    - fos__rev_topic__paper
    - paper__published__journal
    - paper__venue__conference
    - journal__rev_published__paper
    - conference__rev_venue__paper
  labelled: paper
  features: 1024
  hidden: 512
  heads: 4
  classes: 2983
  fanouts: [15, 10, 5]
  dropout: 0.2
  resample_eval: true
  stock_random: true

target: {metric: accuracy, value: 0.72, direction: max}
eval_epochs: 0.05
max_steps: 46195  # two epochs at the smallest batch size that has an RCP
division: closed

global_batch_size: 16384
optimizer:
  name: adam
  lr: 0.002
  betas: [0.9, 0.999]
  weight_decay: 0
  clip: 0
deepspeed:
  zero: 0
  precision: fp32
  max_micro_batch: 1024
