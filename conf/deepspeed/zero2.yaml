# @package benchmark.deepspeed
zero: 2
