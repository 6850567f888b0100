# MLPerf Inference's DLRM-DCNv2, on the first half of day 23 of multi-hot Criteo.
limits:
  server: {latency_ms: 60}
rules:
  model: dlrm-v2
  samples: 330067
  datacenter: [offline, server]
  targets: [99, 99.9]
dataset:
  _target_: trainbench.inference.datasets.recommendation.Criteo
  day: 23
  dense_features: 13
  ids_per_table: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
  # A query has one of these numbers of user-item pairs, each as likely as the others.
  query_sizes: [100, 100, 200, 200, 200, 200, 200, 200, 200, 200, 200, 200, 200, 200, 300, 300, 400,
    500, 600, 700]
accuracy:
  targets:
    AUC: {reference: 80.31}
system:
  _target_: trainbench.inference.systems.recommender.Recommender
  model: models/dlrm_dcnv2
  benchmark: dlrm_dcnv2
  max_batch: 8
any_system: {loaded_samples: 204800}
