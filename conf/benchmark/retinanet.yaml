# RetinaNet with a pretrained ResNeXt-50, on Open Images.
defaults:
  - /data: openimages
  - _self_

name: retinanet
ruleset: 5.1.0
parameters: 37060652
samples: [1170301, 24781]
workload:
  _target_: trainbench.workloads.retinanet.RetinaNet
  classes: 264
  side: 800
  pixel_mean: [0.485, 0.456, 0.406]
  pixel_deviation: [0.229, 0.224, 0.225]
  blocks: [3, 4, 6, 3]
  groups: 32
  group_width: 4
  narrower: 1
  trained_stages: 3
  pyramid_width: 256
  head_deviation: 0.01
  smallest_anchor: 32
  detections: 300
  checkpoint: resnext50_32x4d-7cdf4587.pth
  stock_random: true

target: {metric: mAP, value: 0.34, direction: max}
eval_epochs: 1
max_steps: 36572  # eight epochs
division: closed

global_batch_size: 256
optimizer:
  name: adam
  lr: 1e-4
  betas: [0.9, 0.999]
  weight_decay: 0
  clip: 0
  warmup_epochs: 1
  warmup_factor: 1e-3
  timing: megatron  # the reference's scheduler also starts at warmup_factor
deepspeed:
  zero: 1
  precision: bf16
  max_micro_batch: 32
