# FLUX.1-schnell on encoded CC12M. Weights, gradients and AdamW take 190 GB, spread over the ranks.
defaults:
  - /data: cc12m
  - _self_

name: flux1
ruleset: 6.0.0
parameters: 11891178560
samples: [1099776, 29696]
workload:
  _target_: trainbench.workloads.flux.Flux
  double_layers: 19
  single_layers: 38
  heads: 24
  rope: [16, 56, 56]
  latent_channels: 16
  latent_side: 32
  latent_shift: 0.1159
  latent_scale: 0.3611
  text_tokens: 256
  text_width: 4096
  pooled_width: 768
  caption_dropout: 0.1
  train_folder: cc12m_preprocessed
  eval_folder: coco_preprocessed

target: {metric: loss, value: 0.586, direction: min}
eval_every: 262144
max_steps: 32768  # twice what the smallest batch size that has an RCP needs
division: closed

global_batch_size: 1024
optimizer:
  lr: 2.5e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0
  warmup_steps: 800
  timing: nemo  # the reference's torchtitan warms up in the same way
deepspeed:
  zero: 3
  partitioned: true
  precision: bf16
  max_micro_batch: 8
