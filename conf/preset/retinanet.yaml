# MLPerf Inference's limits for RetinaNet, at the 99th percentile.
limits:
  server: {latency_ms: 100}
rules:
  model: retinanet
  samples: 24781
