#!/usr/bin/env bash
# Set up .venv beside this file if need be, then:
#   ./run.sh [OPTIONS]     train under torchrun (see ./run.sh --help)
#   ./run.sh test          run the tests
#   ./run.sh bench         time the trainer beside a plain one
#   ./run.sh gpu-report    check and time every fast path on one GPU
#   ./run.sh COMMAND ...   run a speedrun command, such as `attempt`, `verify` or `data tokenize`
set -euo pipefail

root=$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv
python=$venv/bin/python
# Many containers set this. The installation leaves bytecode to first use, and without it each rank starts 4 s later.
unset PYTHONDONTWRITEBYTECODE

refuse() {
  echo "error: $*" >&2
  exit 2
}

make_venv() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv "$venv" >/dev/null ||
        refuse "$candidate cannot make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv"
      return
    fi
  done
  refuse "Python 3.11 or later is needed. Install it, or set PYTHON to its path."
}

is_installed() {
  [[ -x $python && $(cat "$1" 2>/dev/null) == "$2" ]]
}

# install STAMP [EXTRAS]: only when the requirements have changed or the checkout has moved.
install() {
  local stamp=$venv/.installed-$1 wanted
  wanted=$(echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum)
  is_installed "$stamp" "$wanted" && return
  mkdir -p "$venv"
  {
    flock 9 || true # Runs that start together must not install at once. Some shared disks have no locks.
    is_installed "$stamp" "$wanted" && return
    echo "Installing into $venv" >&2
    "$python" -m pip --version >/dev/null 2>&1 || make_venv
    # Most of torch is never imported, so compiling all of it to bytecode would only cost time.
    (cd "$root" && "$python" -m pip install --no-compile -r requirements.txt -e ".${2:-}" >&2) ||
      refuse "the installation failed, as pip says above. Run this again to go on."
    echo "$wanted" | tee "$stamp" >"$venv/.installed-train"
  } 9>"$venv/.lock"
}

case ${1:-} in
  test)
    install test '[test]'
    cd "$root"
    exec "$python" -m pytest "${@:2}"
    ;;
  bench | gpu-report)
    install train
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m "benchmarks.${1//-/_}" "${@:2}"
    ;;
  help)
    install train
    exec "$python" -m speedrun --help
    ;;
  "" | -*)
    if [[ " $*" == *" --wandb"* ]]; then install wandb '[wandb]'; else install train; fi
    exec "$python" -m speedrun train "$@"
    ;;
  *)
    install train
    exec "$python" -m speedrun "$@"
    ;;
esac
