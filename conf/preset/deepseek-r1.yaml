# MLPerf Inference's DeepSeek-R1, on AIME, MATH-500, GPQA, MMLU-Pro and LiveCodeBench.
limits:
  server: {ttft_ms: 2000, tpot_ms: 80}
  interactive: {ttft_ms: 1500, tpot_ms: 15}
rules:
  model: deepseek-r1
  samples: 4388
  datacenter: [offline, server, interactive]
  speculative_decoding: [interactive]
dataset:
  _target_: trainbench.inference.datasets.reasoning.Reasoning
  sandbox: null # a command that grades generated code
traffic: {output_tokens: 20000}
accuracy:
  targets:
    exact_match: {reference: 81.3582, optional: true} # only with dataset.sandbox
    # Not MLPerf's. The reference scores at least this, even if all 349 of its programs are right.
    exact_match_without_code: {reference: 79.747, optional: true}
    tokens_per_sample: {reference: 3886.2274, at_least: 90, at_most: 110}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: deepseek-ai/DeepSeek-R1-0528
  dtype: bfloat16
  max_batch: 1
# A request may wait in a server's queue until long answers have ended.
any_system: {loaded_samples: 4388, timeout_s: 3600}
