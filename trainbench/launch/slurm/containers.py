"""How a command enters a pyxis or Apptainer container with our variables and the node's devices."""

from collections.abc import Iterable, Mapping

from trainbench.config.launcher import Container

# Runs on the node, because only the node knows its devices. The first argument is `device`.
# A site's settings or --contain may leave the RDMA devices out of the container's /dev.
APPTAINER_EXEC = """
device=$1; shift
if [ -d /dev/infiniband ]; then set -- --bind=/dev/infiniband "$@"; fi
if [ -e /dev/kfd ] && [ ! -e /dev/nvidiactl ]; then gpus=--rocm; else gpus=--nv; fi
if [ "$device" = cuda ]; then set -- $gpus "$@"; fi
exec apptainer exec --no-eval "$@"
"""


def pyxis_flags(container: Container, variables: Iterable[str]) -> list[str]:
    """The flags for srun. The container has no name, so pyxis removes it however the step ends."""
    flags = [f"--container-image={container.image}"]
    if container.mounts:
        flags.append(f"--container-mounts={','.join(container.mounts)}")
    if names := ",".join(variables):  # the image's value wins for any that is not named here
        flags.append(f"--container-env={names}")
    return [*flags, *container.flags]


def apptainer_prefix(container: Container, device: str) -> list[str]:
    binds = [f"--bind={mount}" for mount in container.mounts]
    script = ["sh", "-c", APPTAINER_EXEC, "apptainer", device]
    return [*script, *binds, *container.flags, container.image]


def apptainer_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The same variables under the names that win over the image's own values."""
    # Apptainer refuses to set HOME this way.
    return {f"APPTAINERENV_{name}": value for name, value in env.items() if name != "HOME"}
