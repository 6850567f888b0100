# MLPerf Inference's Llama 2 70B, which answers OpenOrca's questions.
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
  interactive: {ttft_ms: 450, tpot_ms: 40}
rules:
  model: llama2-70b
  samples: 24576
  datacenter: [offline, server, interactive]
  targets: [99, 99.9]
dataset: {_target_: trainbench.inference.datasets.language.OpenOrca}
traffic: {output_tokens: 1024}
sampling: {min_tokens: 1}
accuracy:
  targets:
    rouge1: {reference: 44.4312}
    rouge2: {reference: 22.0352}
    rougeL: {reference: 28.6162}
    tokens_per_sample: {reference: 294.45, at_least: 90, at_most: 110}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: meta-llama/Llama-2-70b-chat-hf
  dtype: bfloat16
  max_batch: 8
any_system: {loaded_samples: 24576}
