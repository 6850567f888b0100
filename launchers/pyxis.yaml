# Slurm with an enroot container. Set launcher.container.image.
defaults: [slurm, _self_]
container:
  runtime: pyxis
  # Your home folder is not mounted, so the libraries' caches need a writable one in the container.
  flags: [--no-container-mount-home, --container-writable]
