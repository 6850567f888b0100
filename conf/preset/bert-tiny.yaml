# The tiny variant of bert: DistilBERT answers generated questions.
scenario: offline
duration_s: 10
limits:
  server: {latency_ms: 4000}
dataset:
  _target_: trainbench.inference.datasets.squad.Biographies
  tokenizer: distilbert/distilbert-base-cased-distilled-squad
  paragraphs: 8
accuracy:
  targets:
    f1: {}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: question-answering
  model: distilbert/distilbert-base-cased-distilled-squad
  reference: {model: distilbert/distilbert-base-cased-distilled-squad, dtype: float32}
  max_batch: 4
