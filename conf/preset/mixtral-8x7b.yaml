# MLPerf Inference's Mixtral 8x7B, on OpenOrca's questions, GSM8K's word problems and MBXP's code.
limits:
  server: {ttft_ms: 2000, tpot_ms: 200}
rules:
  model: mixtral-8x7b
  samples: 15000
  datacenter: [offline, server]
dataset:
  _target_: trainbench.inference.datasets.language.MixedTasks
  sandbox: null # a command that grades generated code
traffic: {output_tokens: 1024}
sampling: {min_tokens: 2}
accuracy:
  targets:
    rouge1: {reference: 45.5989}
    rouge2: {reference: 23.3526}
    rougeL: {reference: 30.4608}
    gsm8k: {reference: 73.66}
    mbxp: {reference: 60.16, optional: true} # only with dataset.sandbox
    # The submission checker takes 90% of 144.84, and 110% of 145.9.
    tokens_per_sample: {between: [130.356, 160.49]}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: mistralai/Mixtral-8x7B-Instruct-v0.1
  dtype: float16
  max_batch: 8
any_system: {loaded_samples: 15000}
