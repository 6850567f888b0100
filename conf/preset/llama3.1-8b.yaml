# MLPerf Inference's Llama 3.1 8B, which summarises CNN/DailyMail's articles.
limits:
  server: {ttft_ms: 2000, tpot_ms: 100}
  interactive: {ttft_ms: 500, tpot_ms: 30}
rules:
  model: llama3_1-8b
  samples: 13368
  datacenter: [offline, server, interactive]
dataset: {_target_: trainbench.inference.datasets.language.Summaries}
traffic: {output_tokens: 128}
sampling: {min_tokens: 1}
accuracy:
  targets:
    rouge1: {reference: 38.7792}
    rouge2: {reference: 15.9075}
    rougeL: {reference: 24.4957}
    rougeLsum: {reference: 35.793}
    # MLPerf's gen_len of 8,167,644, divided by the samples.
    characters_per_sample: {reference: 610.98474, at_least: 90, at_most: 110}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: meta-llama/Llama-3.1-8B-Instruct
  dtype: bfloat16
  max_batch: 16
any_system: {loaded_samples: 13368}
