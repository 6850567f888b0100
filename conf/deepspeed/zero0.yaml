# @package benchmark.deepspeed
zero: 0
