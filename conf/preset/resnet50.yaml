# MLPerf Inference's limits for ResNet-50, at the 99th percentile.
limits:
  server: {latency_ms: 15}
rules:
  model: resnet50
  samples: 50000
