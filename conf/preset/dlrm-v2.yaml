# MLPerf Inference's limits for DLRMv2, at the 99th percentile.
limits:
  server: {latency_ms: 60}
rules:
  model: dlrm-v2
  samples: 204800
