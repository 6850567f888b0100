# Starts a private Ray cluster inside a Slurm allocation. It takes Slurm's keys.
defaults: [slurm, _self_]
ray: true
