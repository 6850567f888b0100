# Embeddings of short search queries. Small enough for a whole benchmark in a minute on a CPU.
_target_: trainbench.inference.systems.transformers_system.for_task
task: feature-extraction
model: sentence-transformers/all-MiniLM-L6-v2
dtype: float32
reference: {dtype: float32}
threads: 1
max_batch: 32
duration_s: 4
traffic: {samples: 128, prompt_tokens: [6, 12]}
limits:
  server: {latency_ms: 500}
  interactive: {latency_ms: 150}
