"""A wrapped script that claims the network that $NETWORK names. Export NCCL as $LIBRARY for it."""

from support.shell_runs import HONEST

# `nccl MESSAGE` logs as NCCL does. It is kept out of the script, as a library would be.
NCCL = r"""
nccl() {
    [ "$NCCL_DEBUG" = INFO ] || return 0
    file=${NCCL_DEBUG_FILE//%p/$$}
    echo "${HOSTNAME%%.*}:$$:$$ [0] NCCL ${2:-INFO} $1" >> "${file:-/dev/stdout}"
}
report() { echo "debug=$NCCL_DEBUG interface=$NCCL_SOCKET_IFNAME files=$(ulimit -Sn)"; }
"""
SCRIPT = f"""
eval "$LIBRARY"; nccl "Channel 00/16"; nccl "a cable is loose" WARN; report
grep Cpus_allowed_list /proc/self/status; head -1 /proc/self/numa_maps
nccl "Using network $NETWORK"; sleep ${{PAUSE:-0}}
if [ $RANK = 0 ]; then {HONEST}; fi
"""
