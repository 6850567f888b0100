# The tiny variant of the language presets: SmolLM2-135M-Instruct summarises made-up news on a CPU.
scenario: offline
duration_s: 5
limits:
  server: {ttft_ms: 10000, tpot_ms: 1000}
  interactive: {ttft_ms: 5000, tpot_ms: 500}
dataset:
  _target_: trainbench.inference.datasets.language.TinyNews
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  count: 16
traffic: {output_tokens: 12}
sampling: {min_tokens: 2}
accuracy:
  targets:
    rouge1: {}
    rouge2: {}
    rougeL: {}
    tokens_per_sample: {at_least: 90, at_most: 110}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  max_batch: 8
  reference: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
