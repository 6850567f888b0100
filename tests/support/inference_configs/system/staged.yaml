_target_: staged_systems.Batched
duration_s: 0.2
traffic: {samples: 20}
