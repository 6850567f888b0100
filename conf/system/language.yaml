# A causal language model, by its name on Hugging Face or as a folder that `run` saved.
_target_: trainbench.inference.systems.transformers_system.for_task
task: text-generation
model: distilbert/distilgpt2
dtype: float32
reference: {dtype: float32}
max_batch: 16
duration_s: 20
traffic: {samples: 64, prompt_tokens: [8, 24], output_tokens: 8}
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 1000, tpot_ms: 100}
