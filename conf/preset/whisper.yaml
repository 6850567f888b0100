# MLPerf Inference's Whisper Large v3 on LibriSpeech.
scenario: offline
rules:
  model: whisper
  samples: 1633
  datacenter: [offline]
  edge: [offline]
dataset:
  _target_: trainbench.inference.datasets.speech.LibriSpeech
  normalizer: null # a Whisper model's folder, for a node without internet
accuracy:
  targets:
    word_accuracy: {reference: 97.9329} # 100 less the word error rate
system:
  _target_: trainbench.inference.systems.transformers_system.for_task
  task: automatic-speech-recognition
  model: openai/whisper-large-v3
  dtype: bfloat16
  decoding: {language: en, task: transcribe, max_new_tokens: 200}
  max_batch: 16
any_system: {loaded_samples: 1633}
