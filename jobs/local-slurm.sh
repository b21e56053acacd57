#!/usr/bin/env bash
# A one-node Slurm on loopback, for trying the job scripts. It needs root, and Debian's
# slurm-wlm, munge and libpmix-dev; it needs neither systemd nor cgroups.
#   jobs/local-slurm.sh start DIR    then: export SLURM_CONF=DIR/slurm.conf
#   jobs/local-slurm.sh stop DIR
set -euo pipefail
[[ $# == 2 && $1 =~ ^(start|stop)$ ]] || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
mkdir -p "$2"/{state,spool}
dir=$(realpath "$2")
export SLURM_CONF=$dir/slurm.conf

if [[ $1 == stop ]]; then
  scancel --me || true
  for _ in {1..50}; do [[ $(squeue --noheader) ]] || break; sleep 0.2; done
  for daemon in slurmd slurmctld munged; do
    [[ ! -s $dir/$daemon.pid ]] || kill "$(<"$dir/$daemon.pid")" || true
  done
  exit
fi

node=$(hostname -s)
read -r controller_port node_port < <(python3 -c 'import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in "ab"]))')
settings=(
  ClusterName=aclmpi
  "SlurmctldHost=$node(127.0.0.1)" "SlurmctldPort=$controller_port" "SlurmdPort=$node_port"
  CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
  "AuthInfo=socket=$dir/munge.sock,cred_expire=5"  # a requeued job is held for this long
  "StateSaveLocation=$dir/state" "SlurmdSpoolDir=$dir/spool"
  "SlurmctldPidFile=$dir/slurmctld.pid" "SlurmdPidFile=$dir/slurmd.pid"
  "SlurmctldLogFile=$dir/slurmctld.log" "SlurmdLogFile=$dir/slurmd.log"
  ProctrackType=proctrack/linuxproc SelectType=select/cons_tres SelectTypeParameters=CR_CPU
  SchedulerParameters=sched_interval=1,batch_sched_delay=0
  SlurmdParameters=config_overrides  # believe the node's line below, not the hardware
  "NodeName=$node NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000"
  "PartitionName=main Nodes=ALL Default=YES"
)
printf '%s\n' "${settings[@]}" >"$SLURM_CONF"
echo CgroupPlugin=cgroup/v1 >"$dir/cgroup.conf"  # without it slurmd looks for a mounted cgroup

[[ -e $dir/munge.key ]] || mungekey --create --keyfile="$dir/munge.key"
munged --force --key-file="$dir/munge.key" --socket="$dir/munge.sock" \
  --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
slurmctld
slurmd
for _ in {1..100}; do
  [[ $(sinfo --noheader --format=%t 2>/dev/null) != idle ]] || exit 0
  sleep 0.2
done
echo "Slurm did not become idle. See the logs in $dir." >&2
exit 1
