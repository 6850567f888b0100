# MLPerf Inference's limits for Llama2-70B, at the 99th percentile.
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 450, tpot_ms: 40}
rules:
  model: llama2-70b
  samples: 24576
