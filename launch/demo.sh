#!/usr/bin/env bash
# Installs rtd_jax into .venv, and pre-trains for a few minutes. Arguments go to `rtd demo`.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

use_environment
exec rtd demo "$@"
