# @package benchmark.deepspeed
zero: 1
