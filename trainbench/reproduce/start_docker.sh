#!/bin/bash
# Makes one run with a submission's own run_with_docker.sh, unchanged. Written by
# `trainbench reproduce`. Usage: start.sh RUN_WITH_DOCKER LOGS

# Every attempt gets an empty folder, since the rules forbid reusing a data index or a checkpoint.
mkdir -p "$2" && LOGDIR=$(mktemp -d "$2/run_$TRAINBENCH_RUN_INDEX.XXXXXX") || exit
export LOGDIR NEXP=1

# The script passes $RANDOM as the seed. Once it is unset, RANDOM is an ordinary variable.
exec bash -c 'unset RANDOM; RANDOM=$SEED; source "$0"' "$1"
