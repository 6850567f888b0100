# MLPerf Inference's limits for DeepSeek-R1, at the 99th percentile.
limits:
  server: {ttft_ms: 2000, tpot_ms: 80}
  interactive: {ttft_ms: 1500, tpot_ms: 15}
rules:
  model: deepseek-r1
  samples: 4388
