# Every key and its default is listed in docs/reference/keys.md.
defaults:
  - system: null
  - preset: null
  - launcher: local
  - _self_
