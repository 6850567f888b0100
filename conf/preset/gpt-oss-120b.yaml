# MLPerf Inference's GPT-OSS-120B. It is scored on AIME, GPQA and LiveCodeBench, and timed on
# summaries of PubMed's papers.
# The interactive TPOT is LoadGen's. The text of the rules allows 20 ms.
limits:
  server: {ttft_ms: 3000, tpot_ms: 80}
  interactive: {ttft_ms: 2000, tpot_ms: 15}
rules:
  model: gpt-oss-120b
  samples: 4395
  datacenter: [offline, server, interactive]
  speculative_decoding: [interactive]
dataset:
  _target_: trainbench.inference.datasets.reasoning.Harmony
  timed_tokens: 1278.2 # the reference's mean length of a timed answer
  timed_max_tokens: 10240
  sandbox: null # a command that grades generated code
traffic: {output_tokens: 32768}
# The scoring finds the final answer by its special tokens.
sampling: {temperature: 1, top_p: 1, skip_special_tokens: false}
accuracy:
  targets:
    exact_match: {reference: 83.13, optional: true} # only with dataset.sandbox
    # Not MLPerf's. It takes this to meet the target above, with code as good as the reference's.
    exact_match_without_code: {reference: 76.0, at_least: 93.8, optional: true}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: openai/gpt-oss-120b
  dtype: bfloat16
  max_batch: 1
# A request may wait in a server's queue until long answers have ended.
any_system: {loaded_samples: 6396, timeout_s: 3600}
