# Every key and its default is listed in docs/reference/keys.md.
defaults:
  - benchmark: llama_tiny
  - deepspeed: null
  - launcher: local
  - _self_
