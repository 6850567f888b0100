# MLPerf Endpoints' agentic benchmark on Kimi K3. It has no latency limits.
rules:
  model: kimi-k3
  samples: 613
  datacenter: [offline]
  speculative_decoding: [offline]
dataset:
  _target_: trainbench.inference.datasets.agentic.Conversations
  other_test: SWE-bench Verified
scenario: offline
limit: {percentile: 90}
sampling: {temperature: 1, top_p: 1}
traffic: {output_tokens: 8192}
accuracy:
  targets:
    inline_accuracy: {between: [58.32, 100]}
    tokens_per_turn: {between: [425, 520]}
system:
  _target_: trainbench.inference.systems.endpoint.Endpoint
  url: null
any_system: {concurrency: 32, timeout_s: 1800}
