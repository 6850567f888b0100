# MLPerf Inference's limits for Llama3.1-8B, at the 99th percentile.
limits:
  server: {ttft_ms: 2000, tpot_ms: 100}
  interactive: {ttft_ms: 500, tpot_ms: 30}
rules:
  model: llama3_1-8b
  samples: 13368
