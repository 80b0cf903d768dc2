#!/usr/bin/env bash
# Trains on a Slurm cluster, in a job that requeues itself until the run is finished.
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch/slurm.sh [--dry-run] [SBATCH_FLAG...] -- pretrain ARGUMENT...

Submits a job that runs one rtd process on each node, with all of that node's GPUs. Five minutes
before its time limit it saves and is requeued. After a crash or a hang it resumes, up to
three times.

  launch/worker.sh install cuda     once, beforehand; or set RTD_VENV to an environment with rtd
  tail -f rtd-JOB.log               shows the log
  scancel --signal=INT JOB          saves and ends the job
END
}

readonly RETRIES=3 SECONDS_TO_SAVE=300

submit() {
  local checkout rtd dry_run=false
  checkout=$(cd "$(dirname "$0")/.." && pwd)
  # shellcheck source=launch/shell.sh
  source "$checkout/launch/shell.sh"
  # The user's flags come after these, and so override them.
  local flags=(
    --job-name=rtd --output=rtd-%j.log --open-mode=append
    --ntasks-per-node=1 --requeue "--signal=TERM@$SECONDS_TO_SAVE"
  )
  while (($#)) && [[ $1 != -- ]]; do
    case $1 in
      -h | --help) usage && exit ;;
      --dry-run) dry_run=true ;;
      *) flags+=("$1") ;;
    esac
    shift
  done
  (($# == 0)) || shift
  workdir_of "$@" >/dev/null
  rtd=${RTD_VENV:-$checkout/.venv}/bin/rtd

  set -- sbatch "${flags[@]}" "$checkout/launch/slurm.sh" --in-job \
    "$checkout/launch/watch.sh" "$rtd" "$@"
  if $dry_run; then
    quoted "$@"
  elif [[ -x $rtd ]]; then
    "$@"
  else
    fail "There is no $rtd. Run launch/worker.sh install cuda, or set RTD_VENV."
  fi
}

# Slurm runs this from its own copy of the script, away from the checkout.
run_job() {
  local status crashes=0 ended_by_slurm=false
  # The warning before the time limit goes to rtd alone. SIGTERM here is scancel or a preemption.
  trap 'ended_by_slurm=true' TERM
  while true; do
    run_on_nodes "$@" && status=0 || status=$?
    ! $ended_by_slurm || exit "$status"
    case $status in
      0 | 2 | 130) exit "$status" ;; # finished, refused, or stopped by the user
    esac
    # The warning comes once, so a crash after it must requeue too. Slurm 23.02 added the end time.
    if ((status == 143 || ${SLURM_JOB_END_TIME:-2**62} - $(date +%s) < 360)); then
      echo "Requeueing job $SLURM_JOB_ID, which will resume from the last checkpoint."
      exec scontrol requeue "$SLURM_JOB_ID"
    fi
    if ((++crashes > RETRIES)); then
      echo "Giving up after $crashes crashes."
      exit "$status"
    fi
    echo "rtd ended with status $status. Resuming."
  done
}

run_on_nodes() {
  local nodes=$SLURM_JOB_NUM_NODES first
  unset RTD_COORDINATOR
  if ((nodes > 1)); then
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    # Jobs that share a node get different ports.
    export RTD_COORDINATOR=$first:$((20000 + SLURM_JOB_ID % 10000)) RTD_PROCESS_COUNT=$nodes
  fi
  # Some releases of srun do not take --cpus-per-task from the job. And the first process to end
  # must not take the others with it, since one may still be saving.
  # shellcheck disable=SC2016 # each task expands its own number
  srun "--ntasks=$nodes" --ntasks-per-node=1 --export=ALL --label \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    --kill-on-bad-exit=0 "--wait=$SECONDS_TO_SAVE" \
    bash -c 'RTD_PROCESS_ID=$SLURM_PROCID exec "$@"' rtd "$@"
}

if [[ ${1:-} == --in-job ]]; then run_job "${@:2}"; else submit "$@"; fi
