defaults: [llama_tiny, _self_]
workload:
  _target_: hungry.Hungry
  trouble: none
  largest_micro_batch: 1000
  layers: 1
  sequence: 8
global_batch_size: 8
