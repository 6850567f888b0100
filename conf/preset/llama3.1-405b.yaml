# MLPerf Inference's limits for Llama3.1-405B, at the 99th percentile.
limits:
  server: {ttft_ms: 6000, tpot_ms: 175}
  interactive: {ttft_ms: 4500, tpot_ms: 80}
rules:
  model: llama3_1-405b
  samples: 8313
