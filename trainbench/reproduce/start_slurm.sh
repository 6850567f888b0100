#!/bin/bash
# Makes one run with a submission's own run.sub, unchanged. Written by `trainbench reproduce`.
# Usage: start.sh RUN_SUB LOGS, in the folder that holds config_mounts.sh.

if [ -z "${SLURM_JOB_ID-}" ]; then
    echo "This submission's run.sub needs launcher=slurm, on a cluster with pyxis."
    exit 127
fi
# Every attempt gets an empty folder, since the rules forbid reusing a data index or a checkpoint.
mkdir -p "$2" && LOGDIR=$(mktemp -d "$2/run_$TRAINBENCH_RUN_INDEX.XXXXXX") || exit
export LOGDIR NEXP=1 SEED_BASE=$SEED
# The trace of `set -x` gets a file of its own, or it would bury any error message.
exec {BASH_XTRACEFD}>"$LOGDIR/trace.log"

# run.sub looks for its files beside the job's batch script, which here is trainbench's.
scontrol() {
    if [ "$1 $2" = "show job" ]; then
        echo "Command=$PWD/run.sub"
    else
        command scontrol "$@"
    fi
}

# run.sub ignores a crash of the training, which trainbench must see in order to retry the run.
# pyxis prefers the image's value of a variable, so the user's own are added to --container-env.
srun() {
    if [[ $* == *run_and_time.sh ]]; then
        if [ -n "${TRAINBENCH_CONTAINER_ENV-}" ]; then
            local flag=--container-env=$TRAINBENCH_CONTAINER_ENV
            if [[ $* == *--container-env=* ]]; then
                set -- "${@/#--container-env=/$flag,}"
            else
                set -- "$flag" "$@"
            fi
        fi
        SLURM_KILL_BAD_EXIT=1 command srun "$@" || echo $? >"$LOGDIR/exit_code"
    else
        command srun "$@"
    fi
}

(source "$1")
code=$?
if [ -e "$LOGDIR/exit_code" ]; then
    code=$(cat "$LOGDIR/exit_code")
fi
exit "$code"
