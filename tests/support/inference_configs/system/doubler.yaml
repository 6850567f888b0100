_target_: scripted_systems.Doubler
reference: {wrong_every: 0, fault: null, delay_s: 0}
max_batch: 8
duration_s: 0.3
traffic: {samples: 200}
limits:
  server: {latency_ms: 2000}
  interactive: {latency_ms: 1500}
