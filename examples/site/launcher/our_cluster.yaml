# A site's settings, stated once:
#   export TRAINBENCH_CONFIG=/path/to/examples/site
#   trainbench run launcher=our_cluster nodes=4
defaults: [slurm, _self_]

partition: gpu
account: benchmarks
time: 4:00:00
gpus_per_node: 8
exclude: node[017,042]
sbatch: [--switches=1]
setup:
  - module load cuda
env:
  NCCL_IB_HCA: mlx5
  HF_TOKEN: null  # passed on from your shell, and never stored
clear_cache: sudo -n /sbin/sysctl vm.drop_caches=3
after_run:
  - nvidia-smi --query-gpu=temperature.gpu,clocks.sm --format=csv
