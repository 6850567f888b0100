limits:
  server: {latency_ms: 2000}
rules: {model: doubling, samples: 20, datacenter: [offline, server]}
system: {_target_: scripted_systems.Doubler, max_batch: 8}
any_system: {loaded_samples: 10}
dataset: {_target_: scripted_datasets.Numbers}
duration_s: 0.2
accuracy:
  targets:
    right: {reference: 100}
    largest: {between: [30, 38]}
