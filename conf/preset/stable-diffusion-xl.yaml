# MLPerf Inference's limits for Stable Diffusion XL, at the 99th percentile.
limits:
  server: {latency_ms: 20000}
rules:
  model: stable-diffusion-xl
  samples: 5000
