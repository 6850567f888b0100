#!/bin/bash
# Test hosts ctl, n1..nN, each with its own net, UTS, mount, IPC and PID namespace.
# The bridge lives inside ctl: no default route, no DNS, no link to the root namespace.
#   up N | slurm | ray | on HOST CMD... | shape RATE|off [HOST] | link HOST up|down | kill HOST | down
# Needs root, slurm-wlm, munge and iproute2. TB_DIR names its state folder, TB_VENV the environment.
# TB_GRES lists each node's GPUs for Slurm, as in "h100:8 h100:8 none". They are copies of /dev/null.
set -euo pipefail
D=${TB_DIR:?a new folder for the cluster}; VENV=${TB_VENV:-$PWD/.venv}; NET=10.77.0
pid() { cat "$D/$1/pid"; }
net() { nsenter -t "$(pid "$1")" -n "${@:2}"; }
nodes() { seq -f 'n%g' "$(cat "$D/count")"; }
on() {  # at their usual niceness, Ray's workers would starve beside other tests
  nsenter -t "$(pid "$1")" -n -u -m -i -p --wdns="$PWD" env -i \
    PATH="$VENV/bin:/usr/sbin:/usr/bin" HOME="$D/home" LANG=C.UTF-8 SLURM_CONF="$D/slurm.conf" \
    ${PYTHONPATH:+PYTHONPATH="$PYTHONPATH"} \
    GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 DO_NOT_TRACK=true MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI= HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_worker_niceness=0 "${@:2}"
}
host() {  # PID 1 only reaps orphans; killing it ends everything on that host
  mkdir -p "$D/$1/spool"
  setsid unshare -n -u -m -i -p -f bash -ec "
    read -r p _ </proc/self/stat; mount -t proc proc /proc; hostname $1; ip link set lo up
    mount -t tmpfs shm /dev/shm; mount -t tmpfs -o mode=755 run /run
    for f in hosts nsswitch.conf resolv.conf; do mount --bind $D/\$f /etc/\$f; done
    echo \$p >$D/$1/pid; while :; do sleep 3600 & wait; done" </dev/null >"$D/$1/init.log" 2>&1 &
  for _ in $(seq 500); do [ -s "$D/$1/pid" ] && return; sleep .01; done; cat "$D/$1/init.log"; exit 1
}
end() {  # the command-line check guards against a stale, reused pid
  local p; p=$(pid "$1" 2>/dev/null) || return 0
  if grep -qaF "$D/$1/pid" "/proc/$p/cmdline" 2>/dev/null; then kill -9 "$p"; fi
  for _ in $(seq 500); do [ -e "/proc/$p" ] || break; sleep .01; done; rm "$D/$1/pid"
}
declare_node() {  # prints a node's line of slurm.conf, and makes the devices of its TYPE:COUNT GPUs
  if [ "$2" = none ]; then echo "NodeName=$1 CPUs=2 RealMemory=4000"; return; fi
  local last=$((${2#*:} - 1))
  for i in $(seq 0 $last); do mknod "$D/$1/nvidia$i" c 1 3; done
  echo "NodeName=$1 Name=gpu Type=${2%:*} File=$D/$1/nvidia[0-$last]" >>"$D/gres.conf"
  echo "NodeName=$1 CPUs=32 RealMemory=64000 Gres=gpu:$2"
}
case $1 in
up)
  mkdir "$D" "$D/home"; echo "$2" >"$D/count"
  { echo "127.0.0.1 localhost"; echo "$NET.254 ctl"; for h in $(nodes); do echo "$NET.${h#n} $h"; done; } >"$D/hosts"
  printf '%s: files\n' passwd group hosts >"$D/nsswitch.conf"; echo "nameserver 127.0.0.1" >"$D/resolv.conf"
  echo '{}' >"$D/home/ray_bootstrap_config.yaml"  # without it Ray asks the cloud metadata addresses
  host ctl; net ctl ip link add eth0 type bridge
  net ctl ip addr add $NET.254/24 dev eth0; net ctl ip link set eth0 address 02:00:00:00:00:fe up
  for h in $(nodes); do
    host "$h"; net ctl ip link add "$h" type veth peer name eth0 netns "$(pid "$h")"
    net ctl ip link set "$h" master eth0 up
    net "$h" ip addr add "$NET.${h#n}/24" dev eth0; net "$h" ip link set eth0 up
  done ;;
slurm)
  N=$(cat "$D/count"); (umask 077; head -c 128 /dev/urandom >"$D/munge.key")
  read -ra GRES <<<"${TB_GRES-}"
  cat >"$D/slurm.conf" <<CONF
ClusterName=tb
SlurmctldHost=ctl
SlurmUser=root
StateSaveLocation=$D/ctl/spool
SlurmdSpoolDir=$D/%n/spool
SlurmctldLogFile=$D/ctl/slurmctld.log
SlurmdLogFile=$D/%n/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
JobCompType=jobcomp/filetxt
JobCompLoc=$D/jobcomp.txt
ReturnToService=2
KillWait=2
${TB_SLURM_EXTRA-SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
AuthInfo=cred_expire=10
SlurmdTimeout=10}
$(for h in $(nodes); do declare_node "$h" "${GRES[${h#n} - 1]:-none}"; done)
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=brief Nodes=ALL MaxTime=5 State=UP
${TB_PARTITIONS-}
CONF
  for h in ctl $(nodes); do
    on "$h" mkdir /run/munge
    on "$h" munged --key-file="$D/munge.key" --log-file="$D/$h/munged.log" --seed-file=/run/munge/seed
  done
  on ctl slurmctld -c; for h in $(nodes); do on "$h" slurmd; done
  for _ in $(seq 300); do [ "$(on ctl sinfo -h -o '%t %D')" = "idle $N" ] && exit; sleep .1; done; exit 1 ;;
ray)
  # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 stops Ray's route probe to a public DNS address, but also makes
  # `ray start --address` refuse. So the joining CLI process alone gets it back, with the probe stubbed.
  A="--num-cpus=2 --num-gpus=0 --object-store-memory=100000000 --disable-usage-stats"
  JOIN='import socket, ray.scripts.scripts as s; s.ray_constants.ENABLE_RAY_CLUSTER = True
s.services.node_ip_address_from_perspective = lambda _=None: socket.gethostbyname(socket.gethostname())
s.main()'
  on n1 ray get-auth-token --generate >/dev/null  # token auth is on by default; the hosts share HOME
  on n1 ray start --head --node-ip-address=$NET.1 --include-dashboard="${TB_DASHBOARD:-false}" --dashboard-host=$NET.1 --temp-dir=/run/ray $A
  for h in $(nodes | tail -n +2); do
    on "$h" python -c "$JOIN" start --address=$NET.1:6379 --node-ip-address="$NET.${h#n}" $A
  done ;;
on) on "${@:2}" ;;
shape)  # what a node sends: RATE [HOSTS] [BURST] [QUEUE LATENCY]
  for h in ${3:-$(nodes)}; do
    if [ "$2" = off ]; then net "$h" tc qdisc del dev eth0 root 2>/dev/null || true
    else net "$h" tc qdisc replace dev eth0 root tbf rate "$2" burst "${4:-128kb}" latency "${5:-50ms}"; fi
  done ;;
link) net ctl ip link set "$2" "$3" ;;
kill) end "$2" ;;
down) [ -f "$D/count" ] || exit 0; for h in $(nodes) ctl; do end "$h"; done; rm -rf "$D" ;;
*) sed -n 2,6p "$0"; exit 2 ;;
esac
