# MLPerf Inference's GPT-J (last in v5.0), which summarises CNN/DailyMail's articles.
# Set system.model to MLCommons' fine-tuned checkpoint. The base model misses the targets.
limits:
  server: {latency_ms: 20000}
rules:
  model: gptj
  samples: 13368
  datacenter: [offline, server]
  edge: [offline, single_stream]
  targets: [99, 99.9]
dataset:
  _target_: trainbench.inference.datasets.language.Instructions
  tokenizer: null # a folder with GPT-J's tokenizer, in place of Hugging Face's
traffic: {output_tokens: 128}
sampling: {beams: 4, min_tokens: 30}
accuracy:
  targets:
    rouge1: {reference: 42.9865}
    rouge2: {reference: 20.1235}
    rougeL: {reference: 29.9881}
    # MLPerf's gen_len of 4,016,878, divided by the samples. It has no upper bound.
    characters_per_sample: {reference: 300.48459, at_least: 90}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: model/gpt-j # where the reference keeps the checkpoint
  dtype: bfloat16
  max_batch: 1
any_system: {loaded_samples: 13368}
