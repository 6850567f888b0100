# MLPerf Inference's vision-language benchmark: Qwen3-VL on Shopify's product catalogue.
# The model needs several GPUs, so it is normally served: system=endpoint.
limits:
  server: {latency_ms: 12000}
rules:
  model: qwen3-vl-235b-a22b
  samples: 48289
  datacenter: [offline, server]
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: image-text-to-text
  model: Qwen/Qwen3-VL-235B-A22B-Instruct
  dtype: bfloat16
# Tokens are sampled, so two replies to one request differ more than greedy ones.
any_system: {loaded_samples: 48289, agreement: 0.8, timeout_s: 7200}
dataset: {_target_: trainbench.inference.datasets.catalogue.Catalogue}
sampling: {temperature: 1}
traffic: {output_tokens: 1024}
accuracy:
  targets:
    hierarchical_f1: {reference: 0.7903}
