"""Sorts environment variables by whether they may change the work that a run does.

A variable that the code names, or that the config sets, counts unless it is listed exactly. Guesses
from the look of a name apply only to variables that nothing is known to read.
"""

import re
from collections.abc import Mapping

from trainbench.core.redaction import is_generated

# trainbench, a scheduler, a CI service or the login sets these anew for each job.
PER_JOB = re.compile(
    r"(SLURMD?|TRAINBENCH|SSH|XDG|PMIX?|OMPI|PBS|LSB|WANDB|MLFLOW|TMUX|LC)_\w+"
    r"|RANK|LOCAL_RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|\w+_VISIBLE_DEVICES|RAY_(ADDRESS|JOB_ID)"
    r"|(JOB|RUN|BUILD|EXP|EXPERIMENT)_?(ID|NAME|NUMBER)|DATESTAMP|(OUT|OUTPUT|LOG|RESULTS?|TMP)_?DIR"
    r"|GITHUB_(SHA|RUN_\w+|WORKSPACE|OUTPUT|ENV|STEP_SUMMARY)|GIT_COMMIT|BUILD_(BUILDID|URL|TAG)"
    r"|CI_(COMMIT_(SHORT_)?SHA|(JOB|PIPELINE)_(I?ID|URL)|PROJECT_DIR)"
    r"|(PYTHON|MAN|MODULE|C|(LD_)?LIBRARY_)?PATH|(OLD)?PWD|HOME|HOSTNAME|USER|LOGNAME"
    r"|_|SHELL|SHLVL|TERM|TMUX|STY|DISPLAY|COLUMNS|LINES|LANG|EDITOR|PAGER|PS1"
)
# These tune libraries or give the job's size, which is what a comparison usually tests.
OF_THE_SYSTEM = re.compile(
    r"(NCCL|RCCL|GLOO|UCX|UCC|OFI_NCCL|SHARP_COLL|NVSHMEM|MPICH|I_MPI|OMP|GOMP|KMP|MKL|OPENBLAS"
    r"|MALLOC|CUDNN|CUBLAS(LT)?|NVTE|HSA|MIOPEN|TORCHINDUCTOR|TORCHDYNAMO|TORCH_NCCL|TORCH_CUDNN"
    r"|FI_(EFA|CXI|MR|OFI|LOG)|CUDA_(DEVICE|CACHE|MPS)|PYTORCH_TUNABLEOP)_\w+"
    r"|CUDA_(HOME|PATH|VERSION|LAUNCH_BLOCKING|MODULE_LOADING)|ROCM_(HOME|PATH)|FI_PROVIDER"
    r"|TORCH_(HOME|LOGS|EXTENSIONS_DIR|CUDA_ARCH_LIST|DISTRIBUTED_DEBUG)|TRITON_CACHE_DIR"
    r"|PYTORCH_((CUDA|HIP)_)?ALLOC_CONF|XLA_FLAGS|DS_ACCELERATOR|LD_PRELOAD|VIRTUAL_ENV|CONDA_PREFIX"
    r"|PYTHON(UNBUFFERED|HASHSEED|FAULTHANDLER|WARNINGS|DONTWRITEBYTECODE)|TOKENIZERS_PARALLELISM"
    r"|(DGX|N_?|NUM_)(N?NODES|N?GPUS?)|(N_?|NUM_)?(GPU|PROC|TASK|RANK)S?_PER_NODE"
)
# These divide a batch among the ranks, and the logs state the global batch size that results.
OF_THE_BATCH = re.compile(
    r"(?i)(\w*_)?((MICRO|MINI)?BATCH(_?SIZE)?(_PER_[A-Z]+)?|[GM]BS|ACCUM[A-Z]*(_STEPS)?)"
)
# Names like those of shells, terminals, module systems, libraries, containers and CI services.
LIKE_A_TOOL = re.compile(
    r"_.*|BASH_.*|(LS_)?COLOR\w*|(NO|FORCE)_COLOR|LESS\w*|HIST[A-Z]+|PS\d|MAIL|TZ|VISUAL|TE?MP"
    r"|(TERM|ITERM|VTE|KITTY|KONSOLE|GNOME|DBUS|SYSTEMD|JOURNAL|SUDO|VSCODE|JPY|JUPYTER\w*|GIT|GPG"
    r"|PROMPT|CONDA|MAMBA|PYENV|PIP|UV|SPACK|LMOD|SBATCH|SRUN|SALLOC|HYDRA|SGE|LSF|KUBERNETES|POD"
    r"|APPTAINER|SINGULARITY|ENROOT|PYXIS|CONTAINER|RUNNER|ACTIONS|GITLAB|JENKINS|HUDSON|EXECUTOR"
    r"|BUILDKITE|CIRCLE|AGENT|PYTEST|COMET|NEPTUNE|AWS|RAY|CI|GITHUB|BUILD|SYSTEM"
    r"|CUDA|NVIDIA|HIP|ROCR|ROCM|XLA|TRITON|DS|FI|LD|(PY)?TORCH)_\w+|PYTHON[A-Z]+|CI"
    r"|MODULE\w*|LOADEDMODULES|EB(ROOT|DEVEL|VERSION)\w+|VIRTUAL_ENV\w*|KRB5\w+|MAKE(FLAGS|LEVEL)|MFLAGS"
    r"|ENVIRONMENT|WINDOW(ID)?|WORKSPACE\w*"
)
# A name that ends in such a word probably labels a job or says where something is.
LIKE_A_LABEL = re.compile(
    r"(?i)(?!\w*(DATA|CONF|CFG|MODEL|INPUT|TASK|CKPT|CHECKPOINT))(\w*(PATH|DIR|VERSION)|(\w*_)?"
    r"(ID|UUID|PID|TAG|DATE|(START|END)_TIME|TIMESTAMP|SHA|COMMIT|BRANCH"
    r"|(RUN|JOB|EXP|EXPERIMENT|BUILD|STAGE|BRANCH|PROJECT|CLUSTER|HOST|NODE|USER)_?(ID|NAME|NUMBER|LABELS?)"
    r"|HOST|ADDR|ADDRESS|IP|PORT|URL|URI|PROXY|SOCK|SOCKET|TTY|SESSION|HOME|ROOT|PREFIX))"
)


def may_change_the_work(name: str) -> bool:
    """Whether a variable that the config sets, or the user's code names, may affect training."""
    return not (PER_JOB.fullmatch(name) or OF_THE_SYSTEM.fullmatch(name))


def possible_settings(environment: Mapping[str, str]) -> list[str]:
    """The variables that a program might read as settings, even if its code never names them."""
    return [
        name
        for name, value in environment.items()
        if may_change_the_work(name)
        and name.isprintable()
        and not (LIKE_A_TOOL.fullmatch(name) or LIKE_A_LABEL.fullmatch(name))
        and not is_generated(value)
    ]
