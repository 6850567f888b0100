# Image classification. Without traffic.data the images are crops of three sample photographs.
_target_: trainbench.inference.systems.transformers_system.for_task
task: image-classification
model: microsoft/resnet-50
dtype: float32
reference: {dtype: float32}
max_batch: 8
loaded_samples: 1024
duration_s: 20
traffic: {samples: 64}
limits:
  server: {latency_ms: 2000}
  interactive: {latency_ms: 1000}
