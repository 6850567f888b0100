# Slurm with an Apptainer container. Set launcher.container.image.
defaults: [slurm, _self_]
container:
  runtime: apptainer
