# Speech to text. Without traffic.data the recordings are sentences spoken by espeak-ng.
_target_: trainbench.inference.systems.transformers_system.for_task
task: automatic-speech-recognition
model: openai/whisper-tiny
dtype: float32
reference: {dtype: float32}
max_batch: 4
loaded_samples: 1024
duration_s: 20
traffic: {samples: 24}
limits:
  server: {latency_ms: 10000}
  interactive: {latency_ms: 4000}
