# shellcheck shell=bash
# Sourced by demo.sh and test.sh: sets up a virtual environment with this checkout in it.
#
# PYTHON chooses the interpreter, and RTD_VENV the folder (default: .venv in the checkout).

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${RTD_VENV:-$checkout/.venv}

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Error: Python 3.11 or later is needed. Install it, or set PYTHON to its path." >&2
  return 2
}

# install_with_uv EXTRA: uv is minutes faster than pip. On Linux, pip would also bring PyTorch's
# CUDA build for the tests, some 5 GB. uv knows where its makers keep the CPU's.
install_with_uv() {
  local torch install=("$venv/bin/uv" pip install --quiet --system-certs --python "$venv")
  torch=$(grep -o 'torch==[0-9.]*' "$checkout/pyproject.toml")
  "$venv/bin/python" -m pip install --quiet uv || return
  if [[ $1 == dev ]] && ! "${install[@]}" --torch-backend cpu --no-deps "$torch"; then
    echo "PyTorch's own index is out of reach, so pip chooses the build." >&2
    "$venv/bin/python" -m pip install --quiet --no-compile --no-deps "$torch" || return
  fi
  "${install[@]}" --editable "$checkout${1:+[$1]}"
}

# use_environment [EXTRA]: installs on first use, and again when pyproject.toml has changed.
use_environment() {
  local extra=${1:-} python
  local stamp=$venv/installed-${extra:-base}.toml
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python) || return
    "$python" -m venv "$venv" || return
  fi
  if ! cmp -s "$checkout/pyproject.toml" "$stamp"; then
    echo "Installing into $venv. This takes a minute or two, once." >&2
    # uv does not read pip's settings, so where those name the only index, pip takes over.
    install_with_uv "$extra" >&2 ||
      "$venv/bin/python" -m pip install --quiet --no-compile \
        --editable "$checkout${extra:+[$extra]}" >&2 || return
    cp "$checkout/pyproject.toml" "$stamp"
  fi
  PATH=$venv/bin:$PATH
  unset PYTHONDONTWRITEBYTECODE # only what is imported gets compiled, which must happen just once
}
