command:
  run: python scripted.py
target: {metric: loss, value: 1.0, direction: min}
global_batch_size: 8
runs: 3
division: open
