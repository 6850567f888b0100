# MLPerf Inference's ResNet-50 v1.5 on ImageNet. Its datacenter category has been retired.
limits:
  server: {latency_ms: 15}
rules:
  model: resnet50
  samples: 50000
  datacenter: [offline, server]
  edge: [offline, single_stream, multi_stream]
  other_weights: true
dataset: {_target_: trainbench.inference.datasets.vision.ImageNet}
accuracy:
  targets:
    top1: {reference: 76.46}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: image-classification
  model: microsoft/resnet-50
  processing: {resample: 2} # bilinear, as the reference resizes for PyTorch
  decoding: {ids: true}
  max_batch: 32
any_system: {loaded_samples: 1024}
