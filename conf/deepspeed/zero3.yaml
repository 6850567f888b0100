# @package benchmark.deepspeed
zero: 3
