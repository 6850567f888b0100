# MLPerf Inference's Llama 3.1 405B, which summarises and searches long documents.
limits:
  server: {ttft_ms: 6000, tpot_ms: 175}
  interactive: {ttft_ms: 4500, tpot_ms: 80}
rules:
  model: llama3_1-405b
  samples: 8313
  datacenter: [offline, server, interactive]
dataset: {_target_: trainbench.inference.datasets.language.LongContext}
traffic: {output_tokens: 2000}
sampling: {min_tokens: 2}
accuracy:
  targets:
    rougeL: {reference: 21.6666}
    exact_match: {reference: 90.1335}
    tokens_per_sample: {reference: 684.68, at_least: 90, at_most: 110}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: meta-llama/Llama-3.1-405B-Instruct
  dtype: bfloat16
  max_batch: 1
# A request may wait in a server's queue until long answers have ended.
any_system: {loaded_samples: 8313, timeout_s: 3600}
