# Text to video on a CPU. A tiny Wan pipeline is trained at first use to draw moving shapes.
scenario: offline
duration_s: 2
limits:
  server: {latency_ms: 2000}
system:
  _target_: trainbench.inference.systems.diffusers_system.Diffusers
  model: &model "stand-in:wan"
  decoding: &decoding
    num_inference_steps: 1
    guidance_scale: 1
    height: 16
    width: 16
    num_frames: 5
    max_sequence_length: 6
  threads: 1
  max_batch: 4
  reference: {model: *model, dtype: float32, decoding: *decoding}
dataset: {_target_: trainbench.inference.datasets.diffusion.TinyVideoPrompts}
accuracy:
  targets:
    prompt_similarity: {}
    subject_consistency: {}
    motion: {at_least: 90, at_most: 110}
