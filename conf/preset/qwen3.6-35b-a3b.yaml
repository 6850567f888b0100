# MLPerf Endpoints' agentic benchmark on Qwen3.6-35B-A3B. It has no latency limits.
rules:
  model: qwen3_6-35b-a3b
  samples: 613
  datacenter: [offline]
  speculative_decoding: [offline]
dataset:
  _target_: trainbench.inference.datasets.agentic.Conversations
  other_test: SWE-bench Verified
  request:
    repetition_penalty: 1.0
    presence_penalty: 1.5
    chat_template_kwargs: {preserve_thinking: true}
scenario: offline
limit: {percentile: 90}
sampling: {temperature: 1, top_p: 0.95, top_k: 20}
traffic: {output_tokens: 8192}
accuracy:
  targets:
    inline_accuracy: {between: [55.86, 100]}
    tokens_per_turn: {between: [344, 422]}
system:
  _target_: trainbench.inference.systems.endpoint.Endpoint
  url: null
any_system: {concurrency: 32, timeout_s: 1800}
