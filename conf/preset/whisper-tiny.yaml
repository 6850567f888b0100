# The tiny variant of whisper: Whisper tiny transcribes sentences that espeak-ng speaks.
scenario: offline
duration_s: 10
limits:
  server: {latency_ms: 10000}
dataset:
  _target_: trainbench.inference.datasets.speech.SpokenSentences
  normalizer: openai/whisper-tiny
  sentences: 16
accuracy:
  targets:
    word_accuracy: {}
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: automatic-speech-recognition
  model: openai/whisper-tiny
  reference: {model: openai/whisper-tiny, dtype: float32}
  max_batch: 4
  decoding: {language: en, task: transcribe, max_new_tokens: 32}
