# MLPerf Inference's limits for BERT, at the 99th percentile.
limits:
  server: {latency_ms: 130}
rules:
  model: bert
  samples: 10833
