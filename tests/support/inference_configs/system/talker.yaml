_target_: scripted_systems.Talker
reference: {most: 1000}
max_batch: 64
duration_s: 0.3
traffic: {samples: 20, prompt_tokens: [3, 9], output_tokens: 10}
limits:
  server: {ttft_ms: 2000, tpot_ms: 1000}
