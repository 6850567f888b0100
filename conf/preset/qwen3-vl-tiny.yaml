# Vision and language on a CPU: SmolVLM sorts drawn stickers by colour.
scenario: offline
duration_s: 2
limits:
  server: {latency_ms: 12000}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: image-text-to-text
  model: &model HuggingFaceTB/SmolVLM-256M-Instruct
  # One small tile for each image, in place of 17 large ones.
  processing: {do_image_splitting: false, max_image_size: {longest_edge: 192}, image_seq_len: 9}
  max_batch: 4
  reference: {model: *model, dtype: float32}
dataset: {_target_: trainbench.inference.datasets.catalogue.TinyCatalogue}
traffic: {output_tokens: 5}
accuracy:
  targets:
    hierarchical_f1: {}
