#!/usr/bin/env bash
# Runs an rtd command, and kills it if its steps stop, so that its launcher starts it again.
#
# RTD_STALL_SECONDS is how long they may stop (default: 1800). Compiling the step counts as a
# stop, but preparing text and restoring a checkpoint do not.
set -euo pipefail

limit=${RTD_STALL_SECONDS:-1800}
if [[ ! $limit =~ ^[1-9][0-9]*$ ]]; then
  echo "Error: RTD_STALL_SECONDS must be a whole number above 0, not '$limit'." >&2
  exit 2
fi
RTD_HEARTBEAT=$(mktemp)
export RTD_HEARTBEAT

# It counts its own turns and reads no clock, so a job that is suspended as a whole is left alone.
watch() {
  local parent beat last='' still=0
  trap '' TERM INT HUP
  # When rtd ends, this shell gets another parent. rtd's number may linger until it is waited for.
  while read -r _ _ _ parent _ <"/proc/$BASHPID/stat" && ((parent == $1)); do
    beat=$(<"$RTD_HEARTBEAT")
    if [[ -n $beat && $beat == "$last" ]]; then still=$((still + 1)); else still=0; fi
    if ((still > 5 * limit)); then
      echo "rtd has made no step for $limit s, and is killed. If a step can take that long," \
        "raise RTD_STALL_SECONDS." >&2
      kill -KILL "$1"
      break
    fi
    last=$beat
    sleep 0.2
  done
  rm -f "$RTD_HEARTBEAT"
}

watch $$ 9>&- & # without worker.sh's lock
exec "$@"       # in this very process, so that signals and the status are rtd's own
