# MLPerf Inference's limits for GPT-OSS-120B, at the 99th percentile.
# The interactive TPOT is LoadGen's. The text of the rules allows 20 ms.
limits:
  server: {ttft_ms: 3000, tpot_ms: 80}
  interactive: {ttft_ms: 2000, tpot_ms: 15}
rules:
  model: gpt-oss-120b
  samples: 4395
