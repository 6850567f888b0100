defaults: [llama_tiny, _self_]
workload:
  _target_: lagging.Lagging
target: {value: 3.3}
runs: 3
optimizer: {warmup_steps: 10}
