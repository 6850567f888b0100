# MLPerf Inference's DLRM v3, on the sampled part of its synthetic streaming data set.
# No bundled system can run its HSTU model, so it needs your own: system=NAME.
limits:
  server: {latency_ms: 80}
rules:
  model: dlrm-v3
  samples: 349823
  datacenter: [offline, server]
  targets: [99.9]
dataset:
  _target_: trainbench.inference.datasets.recommendation.SyntheticStreaming
  training_timestamps: 90
  timestamps: 100
accuracy:
  target: 99.9
  targets:
    AUC: {reference: 78.663}
    accuracy: {reference: 69.651}
    # A lower normalised entropy is better, but MLPerf's checker has only the lower bound.
    NE: {reference: 86.687, at_least: 99.9, at_most: 100.1}
system: {_target_: trainbench.inference.systems.recommender.refuse_hstu}
any_system: {loaded_samples: 349823}
