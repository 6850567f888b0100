# The tiny variant of resnet50, on crops of three sample photographs.
scenario: offline
duration_s: 10
limits:
  server: {latency_ms: 2000}
dataset:
  _target_: trainbench.inference.datasets.vision.Crops
  images: 48
accuracy:
  targets:
    top1: {}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: image-classification
  model: microsoft/resnet-50
  reference: {model: microsoft/resnet-50, dtype: float32}
  max_batch: 4
  processing: {resample: 2}
  decoding: {ids: true}
