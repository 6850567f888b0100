# MLPerf Inference's limits for Mixtral-8x7B, at the 99th percentile.
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
rules:
  model: mixtral-8x7b
  samples: 15000
