#!/bin/bash
# A real Slurm of four hosts, on a bridge with no route out. tests/slurm/lab.py runs this in new
# namespaces, with the folders that the hosts share. The first holds their common home.
#
# Each host has its own network, name, processes, /tmp, /run and /dev/shm. Slurm pins no CPUs, and
# a node's two GPUs are only names.
set -e

if [ "$1" = --host ]; then
    hostname "$2"
    for folder in /tmp /run /dev/shm; do mount -t tmpfs none $folder; done
    for link in /mnt/shared/*.path; do
        mkdir -p "$(readlink "$link")" && mount --bind "${link%.path}" "$(readlink "$link")"
    done
    mkdir /run/munge /run/slurmd && mknod /run/gpu0 c 1 3 && mknod /run/gpu1 c 1 5
    touch /run/ready
    exec -a "host-$2" bash -c 'while :; do sleep 1000; done' # as process 1, it reaps orphans
fi

on() {
    local first=$(cut -d' ' -f1 "/proc/${pid[$1]}/task/${pid[$1]}/children")
    nsenter -t "$first" -n -m -u -i -p bash -c "$2"
}

# The shared folders may lie under /mnt, or under a folder that each host replaces.
staging=$1/staging && mkdir "$staging" && mount -t tmpfs none "$staging"
for number in $(seq $#); do
    mkdir -p "$staging/shared/$number" && mount --bind "${!number}" "$staging/shared/$number"
    ln -s "${!number}" "$staging/shared/$number.path"
done
script=$(cat "$0")
mount --rbind "$staging" /mnt
mkdir /mnt/slurm && cd /mnt/slurm

printf '127.0.0.1 localhost\n10.77.0.10 login\n10.77.0.11 n1\n10.77.0.12 n2\n10.77.0.13 n3\n' >hosts
mount --bind hosts /etc/hosts
(umask 077 && head -c 128 /dev/urandom >munge.key)
echo 'Name=gpu File=/run/gpu[0-1]' >gres.conf
cat >slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/mnt/slurm/state
SlurmdSpoolDir=/run/slurmd
SlurmdParameters=config_overrides
SlurmdTimeout=${SLURMD_TIMEOUT:-300}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
DefMemPerCPU=3000
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
KillWait=30
AuthInfo=cred_expire=10
NodeName=n[1-3] CPUs=8 Sockets=1 CoresPerSocket=8 ThreadsPerCore=1 RealMemory=32000 Gres=gpu:2
PartitionName=all Nodes=n[1-3] Default=YES State=UP
CONF

ip link set lo up && ip link add name br0 type bridge && ip link set br0 up
declare -A pid
number=10
for name in login n1 n2 n3; do
    unshare -n -m -u -i -p -f --mount-proc --kill-child bash -c "$script" lab --host $name &
    pid[$name]=$!
    until on $name 'test -e /run/ready' 2>/dev/null; do sleep 0.1; done
    ip link add name $name type veth peer name eth0 netns "${pid[$name]}"
    ip link set $name master br0 up
    on $name "ip link set lo up; ip addr add 10.77.0.$((number++))/24 dev eth0; ip link set eth0 up
        munged -f --key-file=/mnt/slurm/munge.key --log-file=/run/munged.log \
            --pid-file=/run/munged.pid --seed-file=/run/munged.seed"
done
on login 'slurmctld -c' && for name in n1 n2 n3; do on $name slurmd; done
on login 'for try in $(seq 600); do [ "$(sinfo -h -t idle -o %D)" = 3 ] && exit; sleep 0.2; done; exit 1'
echo ready
read -r _ # until the tests end, however they do
