"""Sorts environment variables by whether they may change the work that a run does."""

import re
from collections.abc import Mapping

from trainbench.core.redaction import is_generated

# These differ between logins or jobs without changing the work, even if the user's code reads them.
PER_SESSION = re.compile(
    r"(SLURMD?|RAY|TRAINBENCH|SSH|XDG|PMIX?|OMPI|PBS|LSB|CI|GITHUB|WANDB|MLFLOW|TMUX)_\w+"
    r"|(?!\w*(DATA|CONF|CFG|MODEL|INPUT))\w*(PATH|DIR)|\w*(PWD|VISIBLE_DEVICES|(JOB|RUN)_?ID)"
    r"|HOME|HOSTNAME|USER|SHLVL|TERM|TMUX|STY|DISPLAY|COLUMNS|LINES|DATESTAMP"
    r"|_|SHELL|LOGNAME|LANG|LC_\w+|EDITOR|PAGER|PS1|CI"
    r"|RANK|LOCAL_RANK|WORLD_SIZE|MASTER_(ADDR|PORT)"
)
# The variables of shells, terminals, module systems, schedulers, containers and CI services.
OF_A_TOOL = re.compile(
    r"_.*|BASH_.*|(LS_)?COLOR\w*|(NO|FORCE)_COLOR|LESS\w*|HIST[A-Z]+|PS\d|MAIL|TZ|VISUAL|TE?MP"
    r"|(TERM|ITERM|VTE|KITTY|KONSOLE|GNOME|DBUS|SYSTEMD|JOURNAL|SUDO|VSCODE|JPY|JUPYTER\w*|GIT|GPG"
    r"|PROMPT|CONDA|MAMBA|PYENV|PIP|UV|SPACK|LMOD|SBATCH|SRUN|SALLOC|HYDRA|SGE|LSF|KUBERNETES|POD"
    r"|APPTAINER|SINGULARITY|ENROOT|PYXIS|CONTAINER|RUNNER|ACTIONS|GITLAB|JENKINS|HUDSON|EXECUTOR"
    r"|BUILDKITE|CIRCLE|AGENT|PYTEST|COMET|NEPTUNE|AWS)_\w+"
    r"|MODULE\w*|LOADEDMODULES|EB(ROOT|DEVEL|VERSION)\w+|VIRTUAL_ENV\w*|KRB5\w+|MAKE(FLAGS|LEVEL)|MFLAGS"
    r"|ENVIRONMENT|WINDOW(ID)?|WORKSPACE\w*"
)
# A name that ends in such a word labels a job or says where a service is.
LABEL = re.compile(
    r"(?i)(?!\w*(DATA|CONF|CFG|MODEL|INPUT))(\w*_)?"
    r"(ID|UUID|PID|TAG|DATE|(START|END)_TIME|TIMESTAMP|SHA|COMMIT|BRANCH|VERSION"
    r"|(RUN|JOB|EXP|EXPERIMENT|BUILD|STAGE|BRANCH|PROJECT|CLUSTER|HOST|NODE|USER)_?(NAME|NUMBER|LABELS?)"
    r"|HOST|ADDR|ADDRESS|IP|PORT|URL|URI|PROXY|SOCK|SOCKET|TTY|SESSION|HOME|ROOT|PREFIX)"
)
# These tune libraries or give the job's size, which is what a comparison usually tests.
OF_THE_SYSTEM = re.compile(
    r"(NCCL|RCCL|GLOO|UCX|UCC|FI|OFI|SHARP|NVSHMEM|MPICH|I_MPI|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|LD"
    r"|CUDA|CUDNN|CUBLAS(LT)?|NVIDIA|NVTE|HIP|HSA|ROCR|ROCM|MIOPEN|XLA|TRITON|DS"
    r"|(PY)?TORCH(INDUCTOR|DYNAMO)?)_\w+|PYTHON[A-Z]+|TOKENIZERS_PARALLELISM"
    r"|\w*(NNODES|NUM_NODES|NGPUS?|NUM_GPUS|PER_NODE)"
)
# These divide a batch among the ranks, and the logs state the global batch size that results.
OF_THE_BATCH = re.compile(r"\w*(BATCH|ACCUM)\w*|(\w*_)?[GM]BS")


def may_change_the_work(name: str) -> bool:
    """Whether a variable that the config sets, or the user's code names, may affect training."""
    return not any(kind.fullmatch(name) for kind in (PER_SESSION, LABEL, OF_THE_SYSTEM))


def possible_settings(environment: Mapping[str, str]) -> list[str]:
    """The variables that a program might read as settings, even if its code never names them."""
    return [
        name
        for name, value in environment.items()
        if may_change_the_work(name)
        and name.isprintable()
        and not (OF_A_TOOL.fullmatch(name) or is_generated(value))
    ]
