# What healthy hardware gives, for `trainbench accept`. docs/reference/acceptance.md has the format.
# A key is a pattern for a kind of node. These are published figures, measured in other ways than
# ours, so a cluster fails only below 70% of them.

"* x NVIDIA A100-SXM4-*":
  matmul: 271 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x NVIDIA H100 80GB HBM3":
  matmul: 795 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x NVIDIA H200":
  matmul: 795 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x NVIDIA GH200 *GB":
  matmul: 829 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x NVIDIA B200":
  matmul: 1745 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x NVIDIA GB200":
  matmul: 1822 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x AMD Instinct MI300X":
  matmul: 668 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering
"* x AMD Instinct MI355X":
  matmul: 1565 TFLOP/s
  source: the best bf16 matmul in stas00/ml-engineering

"* NVIDIA A100-SXM4-80GB":
  memory: 2 TB/s
  source: the peak bandwidth in stas00/ml-engineering
"* NVIDIA H100 80GB HBM3":
  memory: 3.35 TB/s
  source: the peak bandwidth in stas00/ml-engineering
"* NVIDIA H200":
  memory: 4.8 TB/s
  source: the peak bandwidth in stas00/ml-engineering
"* NVIDIA B200":
  memory: 8 TB/s
  source: the peak bandwidth in stas00/ml-engineering

"8 x NVIDIA H100 80GB HBM3":
  host_copy: 48 GB/s
  in_node: 460 GB/s
  source: a healthy node in Azure/azurehpc-health-checks
