# MLPerf Endpoints' agentic benchmark on DeepSeek-V4.1-Flash. It has no latency limits.
rules:
  model: deepseek-v4_1-flash
  samples: 613
  datacenter: [offline]
  speculative_decoding: [offline]
dataset:
  _target_: trainbench.inference.datasets.agentic.Conversations
  other_test: SWE-bench Verified
  request:
    top_k: 0
    chat_template_kwargs: {thinking: true, reasoning_effort: max}
scenario: offline
limit: {percentile: 90}
sampling: {temperature: 1, top_p: 0.95}
traffic: {output_tokens: 8192}
accuracy:
  targets:
    inline_accuracy: {between: [52.36, 100]}
    tokens_per_turn: {between: [793, 970]}
system:
  _target_: trainbench.inference.systems.endpoint.Endpoint
  url: null
any_system: {concurrency: 32, timeout_s: 1800}
