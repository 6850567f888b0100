# MLPerf Inference's BERT-Large on SQuAD v1.1. Its datacenter category has been retired.
limits:
  server: {latency_ms: 130}
rules:
  model: bert
  samples: 10833
  datacenter: [offline, server]
  edge: [offline, single_stream]
  targets: [99, 99.9]
  other_weights: true
dataset:
  _target_: trainbench.inference.datasets.squad.Squad
  tokenizer: null # a folder with BERT's uncased vocabulary, for a node without internet
accuracy:
  targets:
    f1: {reference: 90.874}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: question-answering
  model: google-bert/bert-large-uncased-whole-word-masking-finetuned-squad
  max_batch: 32
any_system: {loaded_samples: 10833}
