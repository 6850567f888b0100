# The performance phase of MLPerf's edge agentic benchmark on Qwen3.6-27B: one session at a time.
rules:
  model: edge-agentic
  samples: 20
  edge: [offline]
dataset:
  _target_: trainbench.inference.datasets.agentic.Conversations
  other_test: BFCL v4
  delays: false
  request: {seed: 42}
scenario: offline
category: edge
limit: {percentile: 90}
traffic: {output_tokens: 1024}
accuracy:
  targets:
    inline_accuracy: {} # the rules set no target, so it is judged only against your own reference
system:
  _target_: trainbench.inference.systems.endpoint.Endpoint
  url: null
any_system: {concurrency: 1, timeout_s: 600}
