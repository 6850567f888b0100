#!/bin/bash
# Makes one run with a submission's own run_with_docker.sh, unchanged. Written by
# `trainbench reproduce`. Usage: start.sh RUN_WITH_DOCKER LOGS

# Every attempt gets an empty folder, since the rules forbid reusing a data index or a checkpoint.
mkdir -p "$2" && LOGDIR=$(mktemp -d "$2/run_$TRAINBENCH_RUN_INDEX.XXXXXX") || exit
export LOGDIR NEXP=1

# The script passes only its config's variables into the container. This adds the user's own.
docker() {
    local name names=${TRAINBENCH_CONTAINER_ENV-} flags=()
    if [ "$1" = exec ]; then
        for name in ${names//,/ }; do
            flags+=("--env=$name")
        done
    fi
    command docker "$1" "${flags[@]}" "${@:2}"
}
export -f docker

# The script passes $RANDOM as the seed. Once it is unset, RANDOM is an ordinary variable.
# The trace of `set -x` gets a file of its own, or it would bury any error message.
exec bash -c 'unset RANDOM; RANDOM=$SEED BASH_XTRACEFD=9; source "$0"' "$1" 9>"$LOGDIR/trace.log"
