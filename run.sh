#!/usr/bin/env bash
# Set up .venv beside this file if need be, then:
#   ./run.sh [OPTIONS]           train under torchrun (see ./run.sh --help)
#   ./run.sh dry-run [OPTIONS]   try that run on a null H100, with no GPU
#   ./run.sh test                run the tests
#   ./run.sh bench               time the trainer beside a plain one
#   ./run.sh gpu-report          check and time every fast path on one GPU
#   ./run.sh COMMAND ...         run a speedrun command, such as `attempt`, `reproduce`, `verify` or `data tokenize`
set -euo pipefail

root=$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")" && pwd)
venv=$root/.venv
python=$venv/bin/python
pinned=$(sed -n 's/^torch==//p' "$root/requirements.txt")
torch_index=${TORCH_INDEX:-https://download.pytorch.org/whl}
# Many containers set this. The installation leaves bytecode to first use, and without it each rank starts 4 s later.
unset PYTHONDONTWRITEBYTECODE
# NVIDIA's containers set this. It would turn every float32 product of the optimizer into TF32.
unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE

refuse() {
  echo "error: $*" >&2
  exit 2
}

# ---- Which build of torch ----
# A CUDA version or a compute capability is a whole number here: 12.6 is 126.

usable_builds=() # by their CUDA version, the best first; empty if any will do
reason=""
gpu_fault=""

# The sources of these limits are in docs/node.md.
ask_driver() {
  local said cuda capabilities oldest newest
  command -v nvidia-smi >/dev/null || return 0
  if ! said=$(timeout 60 nvidia-smi 2>&1); then
    [[ $said == *"No devices"* ]] || gpu_fault="nvidia-smi fails, so the GPU driver needs attention: ${said%%$'\n'*}"
    return 0
  fi
  [[ $said =~ CUDA\ (UMD\ )?Version\ *:\ *([0-9]+)\.([0-9]) ]] || return 0
  cuda=${BASH_REMATCH[2]}${BASH_REMATCH[3]}
  reason="the GPU driver supports CUDA ${BASH_REMATCH[2]}.${BASH_REMATCH[3]}"
  capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -xE '[0-9]+\.[0-9]' | sort -n) || true
  oldest=${capabilities%%$'\n'*} newest=${capabilities##*$'\n'}
  reason+=${newest:+", and the GPUs have compute capability $newest"}
  oldest=${oldest/./} newest=${newest/./}
  if ((cuda >= 130 && ${oldest:-90} >= 75)); then usable_builds+=(130); fi
  if ((cuda >= 120 && ${newest:-90} < 100)); then usable_builds+=(126); fi
  if ((cuda >= 120 && ${oldest:-90} >= 75)); then usable_builds+=(128); fi
  ((${#usable_builds[@]})) || gpu_fault="no build of torch $pinned runs here: $reason. Update the driver to 525 or later."
}

installed_build() {
  sed -n "s/^cuda.*= '\([0-9]*\)\.\([0-9]\)'/\1\2/p" "$venv"/lib/python*/site-packages/torch/version.py 2>/dev/null || true
}

# A later minor version of CUDA, such as one that the user chose, runs wherever the one before it does.
has_usable_build() {
  local build
  build=$(installed_build)
  case $build in 13?) build=130 ;; 129) build=128 ;; esac
  ((${#usable_builds[@]} == 0)) || [[ " ${usable_builds[*]} " == *" ${build:-none} "* ]]
}

install_torch() {
  local build=${usable_builds[0]} source
  case $build in
    130) source=("torch===$pinned") ;; # PyPI's. With `==`, pip would also take a local CPU build.
    126) source=("torch==$pinned+cu126" --index-url "$torch_index/cu126") ;;
    128) source=("torch==2.11.0+cu128" --index-url "$torch_index/cu128") ;; # the last release with this build
  esac
  echo "Taking torch ${source[0]##*=}, built for CUDA ${build:0:2}.${build:2}, because $reason." >&2
  if [[ $(installed_build) != "$build" ]] && "$python" -m pip show -q torch 2>/dev/null; then
    echo "It replaces the build in $venv." >&2
    "$python" -m pip install -q --dry-run --no-deps --force-reinstall "${source[@]}" || return
    rm -f "$venv"/.installed-*
    # The libraries of CUDA 12 and 13 are different packages that write the same files.
    "$python" -m pip list --format=freeze | grep -Ei '^(torch=|triton=|cuda-|nvidia-(cu|nccl|nv))' | cut -d = -f 1 |
      xargs "$python" -m pip uninstall -qy || return
  fi
  "$python" -m pip install --no-compile "${source[@]}"
}

# ---- The environment ----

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

wanted_stamp() {
  echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum
}

is_installed() {
  [[ -x $python && $(cat "$venv/.installed-$1" 2>/dev/null) == "$(wanted_stamp)" ]] && has_usable_build
}

# Most of torch is never imported, so compiling all of it to bytecode would only cost time.
install_packages() {
  cd "$root"
  if ((${#usable_builds[@]} == 0)); then
    "$python" -m pip install --no-compile -r requirements.txt -e ".$1"
  else
    is_installed train || install_torch || return
    "$python" -m pip install --no-compile -e ".$1"
  fi
}

# install STAMP [EXTRAS]: only when the requirements have changed, the checkout has moved, or torch cannot run here.
install() {
  is_installed "$1" && return
  mkdir -p "$venv"
  {
    flock 9 || true # Runs that start together must not install at once. Some shared disks have no locks.
    is_installed "$1" && return
    echo "Installing into $venv" >&2
    "$python" -m pip --version >/dev/null 2>&1 || make_venv
    (install_packages "${2:-}" >&2) || refuse "the installation failed, as pip says above. Run this again to go on."
    wanted_stamp | tee "$venv/.installed-$1" >"$venv/.installed-train"
  } 9>"$venv/.lock"
}

# For a command that uses no GPU. It does not wait for nvidia-smi unless it has to install.
prepare() {
  is_installed "$1" || ask_driver
  install "$@"
}

prepare_for_gpus() {
  if [[ $arguments == *" --device"[\ =]"cpu "* || $arguments == *" --help "* || $arguments == *" -h "* ]]; then
    prepare "$@"
    return
  fi
  ask_driver
  [[ -z $gpu_fault ]] || is_installed "$1" || refuse "$gpu_fault"$'\n'"To train on the CPU anyway, pass --device cpu."
  install "$@"
}

# The null GPU needs a CUDA 13 build. If .venv has another, it gets an environment of its own inside .venv.
prepare_null_gpu() {
  prepare train
  [[ $(installed_build) == 13? ]] && return
  venv=$venv/null-gpu python=$venv/bin/python
  usable_builds=(130) reason="the null GPU needs that build (about 5 GB)"
  install train
}

run_benchmark() {
  PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m "benchmarks.${1//-/_}" "${@:2}"
}

arguments=" $* "
# Python must not import from the working directory, which may hold another train_gpt.py or another clone.
[[ ${1:-} == test ]] || export PYTHONSAFEPATH=1
case ${1:-} in
  test)
    prepare test '[test]'
    cd "$root"
    exec "$python" -m pytest "${@:2}"
    ;;
  dry-run)
    if [[ $arguments == *" --help "* || $arguments == *" -h "* ]]; then prepare train; else prepare_null_gpu; fi
    run_benchmark "$@"
    ;;
  bench | gpu-report)
    if [[ $arguments == *" --null-gpu "* ]]; then prepare_null_gpu; else prepare_for_gpus train; fi
    run_benchmark "$@"
    ;;
  help)
    prepare train
    exec "$python" -m speedrun --help
    ;;
  "" | -*)
    if [[ $arguments == *" --wandb"* ]]; then prepare_for_gpus wandb '[wandb]'; else prepare_for_gpus train; fi
    exec "$python" -m speedrun train "$@"
    ;;
  train | doctor | attempt | sweep)
    prepare_for_gpus train
    exec "$python" -m speedrun "$@"
    ;;
  reproduce)
    arguments="${arguments%% -- *} " # the rest is the script's
    if [[ $arguments == *" --dry-run "* && $arguments != *" --help "* && $arguments != *" -h "* ]]; then
      prepare_null_gpu
      run_benchmark dry-reproduce "$@"
    fi
    prepare_for_gpus train
    exec "$python" -m speedrun "$@"
    ;;
  data)
    if [[ ${arguments,,} == *parquet* ]]; then prepare parquet '[parquet]'; else prepare train; fi
    exec "$python" -m speedrun "$@"
    ;;
  *)
    prepare train
    exec "$python" -m speedrun "$@"
    ;;
esac
