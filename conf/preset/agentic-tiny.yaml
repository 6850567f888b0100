# Generated sessions with tool calls, on a chat model that suits a CPU.
dataset:
  _target_: trainbench.inference.datasets.agentic.TinyConversations
scenario: offline
duration_s: 1
limit: {percentile: 90}
traffic: {output_tokens: 32}
accuracy:
  target: 80 # one of the 18 turns is worth several percent
  targets:
    inline_accuracy: {}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: text-generation
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  max_batch: 2
  reference: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
any_system: {concurrency: 2}
