# MLPerf Inference's text to video: Wan 2.2 on prompts of VBench. MLPerf asks for 99% of a VBench
# score of 70.48. The scores here are others, so the reference is measured, and results are
# provisional.
scenario: offline
category: datacenter # in SingleStream too
rules:
  model: wan-2.2-t2v-a14b
  samples: 248
  datacenter: [offline, single_stream]
system:
  _target_: trainbench.inference.systems.diffusers_system.Diffusers
  model: &model Wan-AI/Wan2.2-T2V-A14B-Diffusers
  dtype: bfloat16
  loading: {boundary_ratio: 0.875, float32: [vae]}
  decoding: &decoding
    height: 720
    width: 1280
    num_frames: 81
    num_inference_steps: 20
    guidance_scale: 4.0
    guidance_scale_2: 3.0
    negative_prompt: >-
      vivid colors, overexposed, static, blurry details, subtitles, style, work of art, painting,
      picture, still, overall grayish, worst quality, low quality, JPEG artifacts, ugly, deformed,
      extra fingers, poorly drawn hands, poorly drawn face, deformed, disfigured, deformed limbs,
      fused fingers, static image, cluttered background, three legs, many people in the background,
      walking backwards
  reference: {model: *model, dtype: bfloat16, decoding: *decoding}
any_system: {loaded_samples: 248, timeout_s: 7200}
dataset: {_target_: trainbench.inference.datasets.diffusion.VideoPrompts}
accuracy:
  targets:
    prompt_similarity: {}
    subject_consistency: {}
    motion: {at_least: 90, at_most: 110}
