# DLRM v2 for a CPU. It serves the model that this command trains:
#   trainbench run benchmark=dlrm_tiny runs=1 benchmark.save=models/dlrm_tiny
scenario: offline
duration_s: 5
limits:
  server: {latency_ms: 60}
dataset:
  _target_: trainbench.inference.datasets.recommendation.MovieTweetings
  day: 9
  dense_features: 2
  ids_per_table: [1, 1, 3, 1]
  query_sizes: [10, 10, 20, 20, 20, 20, 20, 20, 20, 20, 20, 20, 20, 20, 30, 30, 40, 50, 60, 70]
accuracy:
  targets:
    AUC: {reference: 79}  # what dlrm_tiny is trained to, on the same ratings
system:
  _target_: trainbench.inference.systems.recommender.Recommender
  model: models/dlrm_tiny
  max_batch: 8
