# MLPerf Inference's text to image: Stable Diffusion XL on captions of COCO 2014.
limits:
  server: {latency_ms: 20000}
rules:
  model: stable-diffusion-xl
  samples: 5000
  datacenter: [offline, server] # until v5.1
  edge: [offline, single_stream]
system:
  _target_: trainbench.inference.systems.diffusers_system.Diffusers
  model: stabilityai/stable-diffusion-xl-base-1.0
  dtype: float32
  loading: {add_watermarker: false}
  decoding:
    num_inference_steps: 20
    guidance_scale: 8
    negative_prompt: normal quality, low quality, worst quality, low res, blurry, nsfw, nude
any_system: {loaded_samples: 5000}
dataset: {_target_: trainbench.inference.datasets.diffusion.CocoCaptions}
accuracy:
  targets:
    clip_score: {between: [31.68631873, 31.81331801]}
    fid: {between: [23.01085758, 23.95007626]}
