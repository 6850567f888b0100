# Submits the series with sbatch or, inside an allocation, uses that.
# docs/reference/keys.md lists the keys.
kind: slurm
