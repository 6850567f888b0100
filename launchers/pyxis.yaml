# Slurm with an enroot container. Set launcher.container.image.
defaults: [slurm, _self_]
container:
  runtime: pyxis
  flags: [--no-container-mount-home]
