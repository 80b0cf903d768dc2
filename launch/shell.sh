# shellcheck shell=bash
# Messages and quoting for the launchers. Like them, it keeps to bash 3.2, which macOS has.

say() { echo "$*" >&2; }

fail() {
  say "Error: $*"
  exit 2
}

# Prints words so that a shell reads the same words back.
quoted() {
  local word line='' plain='^[A-Za-z0-9_./:@,+-][A-Za-z0-9_./:@,+=%-]*$' apostrophe="'\"'\"'"
  for word in "$@"; do
    [[ $word =~ $plain ]] || word=\'${word//\'/$apostrophe}\'
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# Prints the workdir among the arguments of rtd.
workdir_of() {
  local word before='' workdir=''
  for word in "$@"; do
    [[ $before != --workdir ]] || workdir=$word
    [[ $word != --workdir=* ]] || workdir=${word#*=}
    before=$word
  done
  [[ -n $workdir ]] ||
    fail "After --, give the arguments of rtd: pretrain --config RECIPE --data DATA --workdir DIR"
  printf '%s\n' "$workdir"
}
