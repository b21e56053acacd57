#!/usr/bin/env bash
# Runs a command as two MPI ranks on two simulated hosts, joined by a virtual cable. Each has
# its own network namespace, host name and shared memory. Needs root, iproute2 and MPICH.
#   two_hosts.sh COMMAND ...
#   RATE=1gbit          limits the cable
#   PRIVATE=D HOSTS=H   shows H/0 at D on the first host, and H/1 at D on the second
set -euo pipefail
self=$(realpath "${BASH_SOURCE[0]}")

if [[ -n ${TWO_HOSTS:-} ]]; then  # mpirun calls this script in place of ssh
  while [[ $1 == -* ]]; do shift; done
  host=$((${1##*.} - 1))
  shift
  exec ip netns exec "$TWO_HOSTS-$host" unshare --uts --ipc bash -ec '
    hostname "host$0"
    mount -t tmpfs tmpfs /dev/shm
    [[ -z ${PRIVATE:-} ]] || mount --bind "$HOSTS/$0" "$PRIVATE"
    eval "$@"' "$host" "$@"
fi

export TWO_HOSTS=aclmpi-$$
trap 'ip netns delete "$TWO_HOSTS-0"; ip netns delete "$TWO_HOSTS-1"' EXIT
ip netns add "$TWO_HOSTS-0"
ip netns add "$TWO_HOSTS-1"
ip link add cable netns "$TWO_HOSTS-0" type veth peer name cable netns "$TWO_HOSTS-1"
for host in 0 1; do
  ip -n "$TWO_HOSTS-$host" address add "10.77.0.$((host + 1))/24" dev cable
  ip -n "$TWO_HOSTS-$host" link set cable up
  ip -n "$TWO_HOSTS-$host" link set lo up
  [[ -z ${RATE:-} ]] || tc -n "$TWO_HOSTS-$host" qdisc add dev cable root tbf rate "$RATE" burst 256kb latency 50ms
done
for host in 0 1; do
  for _ in {1..50}; do [[ $(ip -n "$TWO_HOSTS-$host" link show cable) == *"state UP"* ]] || sleep 0.1; done
done

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}  # each host believes that all the cores are its own
export UCX_TLS=tcp,self UCX_NET_DEVICES=cable FI_PROVIDER=tcp FI_TCP_IFACE=cable MPIR_CVAR_NOLOCAL=1
"$self" 10.77.0.1 "$(printf '%q ' mpirun -launcher ssh -launcher-exec "$self" -iface cable -hosts 10.77.0.1,10.77.0.2 -n 2 "$@")"
echo "bytes between the hosts: $(ip netns exec "$TWO_HOSTS-1" cat /sys/class/net/cable/statistics/tx_bytes)"
