#!/usr/bin/env bash
# Installs and runs rtd on one Linux host, however that host was made.
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch/worker.sh COMMAND

  install EXTRA [DIR]    install Python and this checkout into .venv: tpu, cuda, cuda12 or cpu.
                         Given a run's workdir, take the versions that the run began with
  start ARGUMENT...      start `rtd ARGUMENT...`, which outlives this login
  status                 print idle, running, stopped, lost or "exit STATUS"
  runs ARGUMENT...       print yes if the last start had these arguments, or else no
  logs                   print the log
  news                   print the lines of the log that `news` has not yet printed
  stop                   make rtd save and stop

RTD_VENV names a Python environment that already has rtd. Then nothing is installed.
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
venv=${RTD_VENV:-$checkout/.venv}
state=$checkout/runs/.worker-$HOSTNAME # hosts may share the checkout
readonly SECONDS_TO_SAVE=300
readonly READ_VERSIONS='
import sys
from rtd_jax.checkpoints.versions import NAME, Folder
folder = Folder(sys.argv[1])
print(folder.read(NAME) if folder.has(NAME) else "", end="")'

fail() {
  echo "Error on $HOSTNAME: $*" >&2
  exit 2
}

install() {
  local package uv
  case ${1:-} in
    tpu | cuda | cuda12) package="${checkout}[$1]" ;;
    cpu) package=$checkout ;;
    *) fail "install takes tpu, cuda, cuda12 or cpu." ;;
  esac
  if [[ -n ${RTD_VENV:-} ]]; then
    require_rtd
    return
  fi
  # TPU images come with too old a Python. uv finds or fetches a newer one.
  uv=$(command -v uv || echo "$state/uv/bin/uv")
  [[ -x $uv ]] || python3 -m pip install --quiet --target "$state/uv" uv
  [[ -x $venv/bin/python ]] || "$uv" venv --quiet --python '>=3.11,<3.14' "$venv"
  "$uv" pip install --quiet --python "$venv/bin/python" --editable "$package"
  [[ -n ${2:-} ]] || return 0
  # The workdir may be in a bucket, which takes an installation to read.
  "$venv/bin/python" -c "$READ_VERSIONS" "$2" >"$state/versions"
  [[ ! -s $state/versions ]] || (cd "$state" &&
    "$uv" pip install --quiet --python "$venv/bin/python" --constraint versions --editable "$package")
}

require_rtd() {
  [[ -x $venv/bin/rtd ]] ||
    fail "$venv has no rtd. Run launch/worker.sh install, or set RTD_VENV to an environment with it."
}

# rtd inherits a lock, which the system frees however it ends. A process id would outlive a reboot.
is_running() { ! flock --shared --nonblock "$state/lock" true; }

start() {
  (($#)) || fail "start takes the arguments of rtd, such as: pretrain --config small ..."
  require_rtd
  exec 9>"$state/lock"
  if ! flock --wait 1 9; then
    # The same start may come twice: gcloud repeats a command whose connection broke.
    [[ $(runs "$@") == no ]] || return 0
    fail "another rtd command is running. Stop it first."
  fi
  rm -f "$state"/{pid,ending,stopped}
  printf '%s\0' "$@" >"$state/arguments"
  (
    trap '' HUP
    setsid bash "$checkout/launch/watch.sh" "$venv/bin/rtd" "$@" &
    echo $! >"$state/pid"
    wait $! && status=0 || status=$?
    echo "exit $status" >"$state/ending"
  ) </dev/null >>"$state/log" 2>&1 &
  until [[ -s $state/pid ]]; do
    kill -0 $! 2>/dev/null || [[ -s $state/pid ]] || fail "cannot write in $state. Is the disk full?"
    sleep 0.05
  done
}

runs() { if printf '%s\0' "$@" | cmp -s - "$state/arguments"; then echo yes; else echo no; fi; }

status() {
  if is_running; then
    echo running
  elif [[ -e $state/stopped ]]; then
    echo stopped
  elif [[ -s $state/ending ]]; then
    cat "$state/ending"
  elif [[ -e $state/pid ]]; then
    echo lost
  else
    echo idle
  fi
}

# Every line names its host, since those of many hosts end up on one screen.
log_lines() {
  awk -v host="$HOSTNAME" -v after="$1" -v last="$2" \
    'NR > after && NR <= last { print host ": " $0; fflush() }' "$state/log"
}

news() {
  local shown=0 written
  [[ ! -s $state/shown ]] || shown=$(<"$state/shown")
  written=$(wc -l <"$state/log")
  log_lines "$shown" "$written"
  echo "$written" >"$state/shown"
}

stop() {
  is_running || return 0
  touch "$state/stopped"
  kill -TERM "$(<"$state/pid")" 2>/dev/null || true # it may have ended just now
  kill -CONT "$(<"$state/pid")" 2>/dev/null || true # or a frozen one would not hear it
  if ! flock --shared --wait $SECONDS_TO_SAVE "$state/lock" true; then
    echo "$HOSTNAME: rtd has not stopped in $SECONDS_TO_SAVE s, and is killed." >&2
    kill -KILL -- "-$(<"$state/pid")"
    flock --shared "$state/lock" true
  fi
}

mkdir -p "$state"
: >>"$state/log"
case ${1:-} in
  install | start | runs | status | news | stop) "$@" ;;
  logs) log_lines 0 "$(wc -l <"$state/log")" ;;
  -h | --help) usage ;;
  *)
    usage >&2
    exit 2
    ;;
esac
