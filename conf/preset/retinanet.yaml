# MLPerf Inference's RetinaNet on Open Images. It has been retired.
limits:
  server: {latency_ms: 100}
rules:
  model: retinanet
  samples: 24781
  datacenter: [offline, server]
  edge: [offline, single_stream, multi_stream]
dataset: {_target_: trainbench.inference.datasets.vision.OpenImages}
accuracy:
  targets:
    map: {reference: 37.55}
system:
  _target_: trainbench.inference.systems.torchscript.Detector
  model: null # the reference's resnext50_32x4d_fpn.pth
  side: 800
  max_batch: 8
any_system:
  loaded_samples: 64
  agreement: 0.5 # rounding moves detections across the threshold, which counts as disagreement
