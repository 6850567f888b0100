2 ranks on AMD EPYC:
  source: the acceptance of 2027-01-04
  matmul: 29.69 GFLOP/s
  memory: 5.985 GB/s
  in_node: 307.7 MB/s
  storage: 711.8 MB/s
  send: 2.797 GB/s
  receive: 2.797 GB/s
  all_reduce: 135.7 MB/s
