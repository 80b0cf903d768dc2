#!/usr/bin/env bash
# Trains on a Cloud TPU VM, and makes it anew whenever it is preempted.
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch/tpu_vm.sh run NAME --zone ZONE [OPTION...] -- pretrain ARGUMENT...
       launch/tpu_vm.sh status|logs|stop|delete NAME --zone ZONE [--project ID] [--dry-run]

`run` creates the VM, installs this checkout, starts rtd on every worker, shows the log, and
resumes after a preemption, a crash or a hang. Ctrl-C leaves training running; `run` rejoins it.

  --type TYPE          such as v5litepod-8; without it, the VM must exist and is never replaced
  --spot               ask for a spot VM
  --version VERSION    the TPU software (default: Google's choice for JAX on that type)
  --create-flag FLAG   pass a flag to `gcloud compute tpus tpu-vm create`; may be repeated
  --env NAME=VALUE     set a variable on the workers; may be repeated
  --mounted-workdir    the workdir is a path on a file system that outlives the VM
  --delete             delete the VM when training has finished or failed
  --retries N          how many crashes to resume from on one VM (default: 3)
  --poll SECONDS       the pause between looks at the VM (default: 30)
  --project ID         default: gcloud's
  --dry-run            print the gcloud commands and run none
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/shell.sh
source "$checkout/launch/shell.sh"

readonly REMOTE=rtd_jax_launch # the copy of the checkout, in each worker's home
readonly ARCHIVE=$REMOTE.tar.gz
readonly SOURCES=(pyproject.toml README.md configs launch rtd_jax)

action='' name='' zone='' project='' type='' version='' workdir='' retries=3 poll=30
spot=false durable=false delete=false dry_run=false
create_flags=() variables=() training=()

read_arguments() {
  case ${1:-} in
    run | status | logs | stop | delete) action=$1 name=${2:-} ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
  esac
  [[ $name =~ ^[a-z][a-z0-9-]*$ ]] ||
    fail "After $action, give the VM a name of small letters, digits and hyphens."
  shift 2
  while (($#)); do
    case $1 in
      --) shift && training=("$@") && break ;;
      --spot) spot=true create_flags+=(--spot) ;;
      --mounted-workdir) durable=true ;;
      --delete) delete=true ;;
      --dry-run) dry_run=true ;;
      -h | --help) usage && exit ;;
      --*=*) set_option "${1%%=*}" "${1#*=}" ;;
      *) set_option "$1" "${2:-}" && shift ;;
    esac
    shift
  done
  [[ -n $zone ]] || fail "Give the VM's --zone, such as us-west4-a."
  [[ $retries =~ ^(0|[1-9][0-9]*)$ ]] || fail "--retries takes a whole number, not '$retries'."
  [[ $poll =~ ^[0-9]*\.?[0-9]+$ ]] || fail "--poll takes a number of seconds, not '$poll'."
  $dry_run || command -v gcloud >/dev/null || fail "gcloud is not on PATH. Install Google's CLI."
}

set_option() {
  case $1 in
    --zone | --project | --type | --version | --retries | --poll) printf -v "${1#--}" %s "$2" ;;
    --create-flag) create_flags+=("$2") ;;
    --env)
      [[ $2 =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || fail "--env takes NAME=VALUE, not '$2'."
      variables+=("$2")
      ;;
    *) fail "There is no option $1. The arguments of rtd go after --. See --help." ;;
  esac
  [[ -n $2 && $2 != -- ]] || fail "$1 needs a value."
}

check_workdir() {
  workdir=$(workdir_of ${training[@]+"${training[@]}"}) || exit
  [[ $workdir != *://* ]] || durable=true
  if $durable; then
    return
  elif $spot || $delete; then
    fail "The workdir $workdir would be lost with the VM. Use gs://BUCKET/FOLDER," \
      "or add --mounted-workdir if it is on a file system that outlives the VM."
  fi
  say "Warning: if the workdir $workdir is on the VM's own disk, it goes when the VM does," \
    "and several hosts cannot share it."
}

choose_version() {
  case $type in
    v[234]-*) version=tpu-ubuntu2204-base ;;
    v5litepod-*) version=v2-alpha-tpuv5-lite ;;
    v5p-*) version=v2-alpha-tpuv5 ;;
    v6e-*) version=v2-alpha-tpuv6e ;;
    *) fail "The software for --type $type is not known here. Check the type, or give --version." ;;
  esac
}

# Talking to the VM

tpu() {
  set -- gcloud compute tpus tpu-vm "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet
  if $dry_run; then quoted "$@"; else "$@" </dev/null; fi
}

# Prints READY, PREEMPTED and so on, or ABSENT. `describe` would fail alike for no VM and no network.
vm_state() {
  tpu list '--format=value(name.basename(),state)' |
    awk -v name="$name" '$1 == name { state = $2 } END { print state ? state : "ABSENT" }'
}

# gcloud reports every connection on standard error, which is shown only if the command fails.
on_workers() {
  local messages
  { messages=$(tpu ssh "$name" --worker=all "--command=$1" \
    --ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=20 2>&1 >&3); } 3>&1 && return
  say "$messages"
  return 1
}

worker() {
  # shellcheck disable=SC2016 # the worker expands it, so that a VM's own setting stands
  local coordinator='RTD_COORDINATOR="${RTD_COORDINATOR-auto}"' command
  command=$(quoted ${variables[@]+"${variables[@]}"} bash launch/worker.sh "$@")
  [[ $1 != start ]] || command="$coordinator $command"
  on_workers "cd $REMOTE && env $command"
}

worker_statuses() {
  local script=$REMOTE/launch/worker.sh
  on_workers "if [ -e $script ]; then bash $script status; else echo idle; fi"
}

create_vm() {
  say "Creating $name, a $type in $zone."
  tpu create "$name" "--accelerator-type=$type" "--version=$version" \
    ${create_flags[@]+"${create_flags[@]}"} 2>&1 | tee "$scratch/creation"
}

delete_vm() {
  say "Deleting $name."
  tpu delete "$name"
}

install_and_start() {
  say "Installing this checkout on $name, and starting rtd."
  tpu scp "$scratch/$ARCHIVE" "$name:" --worker=all &&
    on_workers "mkdir -p $REMOTE && cd $REMOTE && rm -rf ${SOURCES[*]} && tar -xzf ../$ARCHIVE" &&
    worker install tpu "$workdir" &&
    worker start "${training[@]}"
}

# Looking after a run

existed=false  # the VM has been ready at some time, so the flags that create it are sound
standing=false # the VM was ready, and this script has not deleted it since
launched=false # this script has begun training at some time, so what runs on the VM is its own
started=false  # the workers' statuses are those of the present attempt
misses=0       # looks in a row at which a worker did not answer
crashes=0      # on the present VM, each within six hours of the one before
last_crash=0

run() {
  check_workdir
  [[ -z $type || -n $version ]] || choose_version
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  # Packed once, so that a new VM gets the same code however the checkout has changed since.
  COPYFILE_DISABLE=1 tar -czf "$scratch/$ARCHIVE" --exclude=__pycache__ \
    -C "$checkout" "${SOURCES[@]}"
  if $dry_run; then
    [[ -z $type ]] || create_vm
    install_and_start && worker_statuses && worker news
    ! $delete || delete_vm
    return
  fi
  trap 'say "No longer watching. Training goes on, but is not resumed if it ends."; leave 130' INT

  local state
  state=$(vm_state) || fail "gcloud cannot list the TPUs in $zone. Its message is above."
  while true; do
    case $state in
      READY) existed=true standing=true && tend_workers ;;
      ABSENT | PREEMPTED | TERMINATED) replace_vm "$state" ;;
      STOPPED) fail "$name is stopped. Start it with gcloud, or delete it." ;;
      *) say "Waiting: $name is $state." ;;
    esac
    sleep "$poll"
    state=$(vm_state 2>"$scratch/listing") || { require_login && state='out of reach'; }
  done
}

# No amount of waiting brings a login back, and meanwhile the VM is billed.
require_login() {
  cat "$scratch/listing" >&2
  grep -qiE 'gcloud auth login|reauthenticat|invalid_grant|UNAUTHENTICATED' "$scratch/listing" ||
    return 0
  # gcloud gives the same advice when it cannot reach the server that renews its tokens.
  ! grep -qiE 'Max retries|Connection|timed out|name resolution' "$scratch/listing" || return 0
  say "gcloud's login has expired, so $name is no longer watched. Run gcloud auth login, and" \
    "then this command again."
  leave 1
}

replace_vm() {
  [[ -n $type ]] || fail "$name is $1 in $zone. To have it created, give --type."
  if [[ $1 != ABSENT ]]; then
    $durable || fail "$name is $1, and its disk holds the workdir. To start afresh, delete it."
    say "$name is $1. Training will resume on a new VM."
    delete_vm || return 0
  elif $standing && ! $spot; then
    fail "$name has been deleted."
  fi
  standing=false started=false crashes=0
  create_vm || $existed || grep -qi capacity "$scratch/creation" ||
    fail "gcloud cannot create $name. Its message is above."
}

tend_workers() {
  local statuses
  if ! statuses=$(worker_statuses); then
    # Training may well go on without ssh, but then nothing would ever end it.
    if ! $started || ((++misses % 60 == 0)); then count_crash "Cannot reach every worker."; fi
  elif $started; then
    misses=0
    worker news || true
    judge "$statuses"
  elif [[ $statuses != *running* ]]; then
    launch
  elif $launched; then
    worker stop || true # what is left of an attempt that failed
  else
    rejoin
  fi
}

launch() {
  launched=true
  if install_and_start; then
    started=true
  else
    count_crash "Cannot install or start rtd."
  fi
}

rejoin() {
  local answers
  answers=$(worker runs "${training[@]}") || return 0
  [[ $answers != *no* ]] ||
    fail "$name is running another command. Stop that first, or use another VM."
  say "Rejoining the training on $name."
  launched=true started=true
}

judge() {
  if ! grep -qvx 'exit 0' <<<"$1"; then
    say "Training has finished."
    finish 0
  elif ! grep -qvx -e running -e 'exit 0' <<<"$1"; then
    return
  elif grep -qx stopped <<<"$1"; then
    say "Training was stopped. The same command resumes it."
    leave 0
  fi
  # The hosts can only start together, so those that are left must end first.
  worker stop && worker news || true
  started=false
  if grep -qx 'exit 2' <<<"$1" && survives; then
    say "rtd refused to go on. Its message is above."
    finish 2
  fi
  count_crash "Training broke off ($(paste -sd, - <<<"$1"))."
}

# A preemption first shows as workers that fail, and only later in the VM's state.
survives() { sleep "$poll" && [[ $(vm_state) == READY ]]; }

count_crash() {
  say "$1"
  ((SECONDS - last_crash < 6 * 3600)) || crashes=0 # rare crashes must not add up over weeks
  crashes=$((crashes + 1)) last_crash=$SECONDS
  if ((crashes > retries)) && survives; then
    say "Giving up after $crashes failure(s) on this VM."
    finish 1
  fi
}

finish() {
  $delete || leave "$1"
  for _ in 1 2 3; do
    if delete_vm; then exit "$1"; fi
    sleep "$poll"
  done
  leave 1
}

leave() {
  say "$name is billed until you run:" \
    "$(quoted "$0" delete "$name" --zone "$zone" ${project:+--project "$project"})"
  exit "$1"
}

status() {
  local state=READY
  if ! $dry_run; then
    state=$(vm_state)
    echo "$name is $state."
  fi
  [[ $state != READY ]] || worker_statuses
}

read_arguments "$@"
case $action in
  run | status) "$action" ;;
  logs | stop) worker "$action" ;;
  delete) delete_vm ;;
esac
