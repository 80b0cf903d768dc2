#!/usr/bin/env bash
# Runs launch/slurm.sh on a real Slurm of two nodes, both on this machine, and checks that the job
# saves before its time limit, is requeued, resumes, and saves again when it is cancelled.
#
#   RTD_VENV=.venv benchmarks/slurm.sh
#
# It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. The cluster lives in a
# network namespace of its own, which has only loopback, and ends with the script.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
  exec unshare --net --uts --pid --fork --mount-proc --kill-child "$0" --inside
fi
checkout=$(cd "$(dirname "$0")/.." && pwd)
RTD_VENV=$(cd "${RTD_VENV:-$checkout/.venv}" && pwd)
scratch=$(mktemp -d)
trap 'cat "$scratch"/rtd-*.log || tail "$scratch"/*.log; rm -rf "$scratch"' EXIT
cd "$scratch"
export RTD_VENV SLURM_CONF=$scratch/slurm.conf RTD_CACHE_DIR=$scratch/cache
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with only 127.0.0.1, names do not resolve to IPv4
printf '127.0.0.1 localhost first\n127.0.0.2 second\n' >hosts
mount --bind hosts /etc/hosts # seen only in this script's namespace
hostname first

mungekey --create --keyfile=key
munged --force --key-file="$scratch/key" --socket="$scratch/munge" --pid-file="$scratch/munge.pid" \
  --log-file="$scratch/munge.log" --seed-file="$scratch/seed"
cat >slurm.conf <<END
ClusterName=local
SlurmctldHost=first
AuthInfo=socket=$scratch/munge
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool-%n
SlurmctldPidFile=$scratch/control.pid
SlurmdPidFile=$scratch/%n.pid
SlurmctldLogFile=$scratch/control.log
SlurmdLogFile=$scratch/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
CommunicationParameters=NoInAddrAny
NodeName=first,second CPUs=1
PartitionName=all Nodes=ALL Default=YES
END
slurmctld
slurmd
unshare --uts sh -c 'hostname second && slurmd'

# until_true WHAT COMMAND...
until_true() {
  for _ in {1..600}; do
    if "${@:2}"; then echo "ok: $1" && return; fi
    sleep 1
  done
  echo "FAILED: $1"
  exit 1
}
logged() { [[ $(grep -cs "$1" rtd-1.log) -ge ${2:-1} ]]; }
job_is() { [[ $(squeue --noheader --states=all --jobs=1 --format=%T) =~ $1 ]]; }

"$checkout/launch/slurm.sh" --nodes=2 --time=4 --signal=TERM@120 \
  -- pretrain --config smoke:cpu --data "$checkout/docs" --workdir run --set train.steps=1e7 \
  --set log.every_steps=500 --set evaluation.every_steps=1e7 --set checkpoint.every_steps=1e7
until_true "both nodes save before the time limit" logged "Stopped and saved" 2
until_true "the job is requeued" job_is PENDING
scontrol update JobId=1 StartTime=now # in place of Slurm's two minutes of waiting
until_true "it resumes" logged "Resuming from step" 2
sleep 20
scancel --signal=INT 1
until_true "both nodes save when it is cancelled" logged "Stopped and saved" 4
until_true "it ends, and is not requeued" job_is "FAILED|CANCELLED"
