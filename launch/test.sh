#!/usr/bin/env bash
# Installs rtd_jax and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

use_environment dev
cd "$checkout"
exec pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
