# Submits the series with sbatch or, inside an allocation, uses that. docs/slurm.md has the keys.
kind: slurm
