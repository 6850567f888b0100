# A tiny Qwen3 learns the text of trainbench's manual.
# trainbench run --config-dir examples/own_text benchmark=manual
defaults: [causal_lm, _self_]

model: config.json
text: ../../docs/how-to
tokenizer: bytes
seq_len: 64
target: {metric: loss, value: 2.8, direction: min}

optimizer: {lr: 3e-3}
deepspeed: {precision: fp32, max_micro_batch: 32}
division: open
