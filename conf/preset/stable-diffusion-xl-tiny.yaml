# Text to image on a CPU. A tiny SDXL pipeline is trained at first use to draw coloured shapes.
scenario: offline
duration_s: 2
limits:
  server: {latency_ms: 2000}
system:
  _target_: trainbench.inference.systems.diffusers_system.Diffusers
  model: &model "stand-in:sdxl"
  decoding: &decoding {num_inference_steps: 1, guidance_scale: 1, height: 16, width: 16}
  threads: 1
  max_batch: 4
  reference: {model: *model, dtype: float32, decoding: *decoding}
dataset: {_target_: trainbench.inference.datasets.diffusion.TinyCaptions}
accuracy:
  targets:
    prompt_similarity: {}
    frechet_distance: {at_most: 105}
