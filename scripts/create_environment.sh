#!/usr/bin/env bash
# Usage: create_environment.sh DIRECTORY PYTHON_VERSION REQUIREMENT...
# Creates or updates a virtual environment. uv finds the interpreter, or downloads it.
set -euo pipefail
directory=$1
python_version=$2
shift 2
uv_environment=$PWD/.venv-uv

exit_with_error() {
  echo "error: $1" >&2
  exit 1
}

install_uv() {
  # Inside the checkout, pyenv's python3 fails unless the version in .python-version is installed.
  cd /
  for python in python3 python3.15 python; do
    if "$python" -m venv --clear "$uv_environment" &&
      "$uv_environment/bin/python" -m pip install uv; then
      return
    fi
  done
  return 1
}

uv=uv
if ! uv --version > /dev/null 2>&1; then
  uv=$uv_environment/bin/uv
  "$uv" --version > /dev/null 2>&1 || (install_uv) > /dev/null 2>&1 ||
    exit_with_error "install uv (https://docs.astral.sh/uv/): 'python3 -m venv' or 'pip install uv' failed"
fi

installed_version=$("$directory/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' \
  2> /dev/null || true)
if [ "$installed_version" != "$python_version" ]; then
  # uv does not see a pyenv version that is not selected, so ask the shim for its executable.
  interpreter=$(PYENV_VERSION=$python_version "python$python_version" \
    -c 'import sys; print(sys.executable)' 2> /dev/null) || interpreter=$python_version
  "$uv" python find --no-project --system "$interpreter" > /dev/null 2>&1 ||
    "$uv" python install --no-bin "$python_version" > /dev/null 2>&1 ||
    exit_with_error "install Python $python_version: it is not on PATH, and 'uv python install $python_version' failed"
  "$uv" venv --quiet --no-project --clear --seed --python "$interpreter" "$directory"
fi

# Bytecode is compiled here because the tests start hundreds of processes.
"$uv" pip install --quiet --compile-bytecode --python "$directory/bin/python" "$@"
