#!/usr/bin/env bash
# Set up .venv beside this file if need be, then:
#   ./run.sh [OPTIONS]           train under torchrun (see ./run.sh --help)
#   ./run.sh screen IDEA.py      try an idea beside a baseline, on a CPU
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
oldest_python=$(<"$root/.python-version")
# Many containers set this. The installation leaves bytecode to first use, and without it each rank starts 4 s later.
unset PYTHONDONTWRITEBYTECODE
# NVIDIA's containers set this. It would turn every float32 product of the optimizer into TF32.
unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE

refuse() {
  echo "error: $*" >&2
  exit 2
}

# ---- Which build of torch ----

cuda_reason="" # why torch must be a CUDA 13 build; empty if any build will do
gpu_fault=""

# The sources of these limits are in docs/node.md.
ask_driver() {
  local said cuda oldest
  command -v nvidia-smi >/dev/null || return 0
  if ! said=$(timeout 60 nvidia-smi 2>&1); then
    [[ $said == *"No devices"* ]] || gpu_fault="nvidia-smi fails, so the GPU driver needs attention: ${said%%$'\n'*}"
    return 0
  fi
  [[ $said =~ CUDA\ (UMD\ )?Version\ *:\ *([0-9]+\.[0-9]) ]] || return 0
  cuda=${BASH_REMATCH[2]}
  oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -xE '[0-9]+\.[0-9]' | sort -n | head -n 1) || true
  if [[ -n $oldest ]] && ((${oldest/./} < 75)); then
    gpu_fault="torch $pinned needs GPUs of compute capability 7.5 or later, and one here has $oldest."
  elif ((${cuda%.*} < 13)); then
    gpu_fault="torch $pinned needs CUDA 13, and the GPU driver supports CUDA $cuda. Update the driver to 580 or later."
  else
    cuda_reason="the GPU driver supports CUDA $cuda"
    return 0
  fi
  gpu_fault+=$'\n'"To use an older torch instead, see \"With an older driver or Python\" in $root/docs/node.md."
}

has_cuda_13() {
  grep -qs "^cuda.*= '13\." "$venv"/lib/python*/site-packages/torch/version.py
}

# PyPI's build. With `==`, pip would also take a local CPU build.
install_torch() {
  echo "Taking torch $pinned, built for CUDA 13, because $cuda_reason." >&2
  if ! has_cuda_13 && "$python" -m pip show -q torch 2>/dev/null; then
    echo "It replaces the build in $venv." >&2
    "$python" -m pip install -q --dry-run --no-deps --force-reinstall "torch===$pinned" || return
    rm -f "$venv"/.installed-*
    # The libraries of CUDA 12 and 13 are different packages that write the same files.
    "$python" -m pip list --format=freeze | grep -Ei '^(torch=|triton=|cuda-|nvidia-(cu|nccl|nv))' | cut -d = -f 1 |
      xargs "$python" -m pip uninstall -qy || return
  fi
  "$python" -m pip install --no-compile "torch===$pinned"
}

# ---- The environment ----

is_new_enough() {
  "$1" -c "import sys; sys.exit(sys.version_info < (${oldest_python/./, }))" 2>/dev/null
}

make_venv() {
  local candidate candidates=(python3 "python$oldest_python" python)
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if is_new_enough "$candidate"; then
      "$candidate" -m venv "$venv" >/dev/null || refuse "$candidate cannot make a virtual environment." \
        "On Debian or Ubuntu: apt-get install python$oldest_python-venv"
      return
    fi
  done
  refuse "Python $oldest_python or later is needed, and was not found as: ${candidates[*]}." \
    "Install it, as with \`uv python install $oldest_python\`, or set PYTHON to its path."
}

# It is never removed or moved here: it may hold the user's own packages, and a run may be using it.
refuse_old_venv() {
  if [[ -e $python || -L $python ]] && ! is_new_enough "$python"; then
    refuse "the Python of $venv is older than $oldest_python, or is gone. Move that folder away, and run this again:" \
      $'\n'" mv -T $(printf '%q %q' "$venv" "$venv-old")"
  fi
}

wanted_stamp() {
  echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum
}

is_installed() {
  [[ -x $python && $(cat "$venv/.installed-$1" 2>/dev/null) == "$(wanted_stamp)" ]] &&
    { [[ -z $cuda_reason ]] || has_cuda_13; }
}

# Most of torch is never imported, so compiling all of it to bytecode would only cost time.
install_packages() {
  cd "$root"
  if [[ -z $cuda_reason ]]; then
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
    refuse_old_venv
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
  if [[ $arguments == *" --device"[\ =]"cpu "* || $arguments == *" --help "* || $arguments == *" -h "* ]] ||
    [[ $arguments == *" --preset"[\ =]"proxy "* && $arguments != *" --device"* ]]; then
    prepare "$@"
    return
  fi
  ask_driver
  [[ -z $gpu_fault ]] || is_installed "$1" || refuse "$gpu_fault"$'\n'"To train on the CPU anyway, pass --device cpu."
  install "$@"
}

# prepare_with_extras [COMMAND]: each is installed when it is first needed.
prepare_with_extras() {
  local extra extras=()
  [[ ${1:-} != search ]] || extras+=(search)
  for extra in slurm wandb; do
    [[ $arguments != *" --$extra"* ]] || extras+=("$extra")
  done
  ((${#extras[@]})) || prepare_for_gpus train
  for extra in "${extras[@]}"; do
    prepare_for_gpus "$extra" "[$extra]"
  done
}

# The null GPU needs a CUDA 13 build. If the user has put another into .venv, it gets an environment of its own there.
prepare_null_gpu() {
  prepare train
  has_cuda_13 && return
  venv=$venv/null-gpu python=$venv/bin/python
  cuda_reason="the null GPU needs that build (about 5 GB)"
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
    prepare_with_extras
    exec "$python" -m speedrun train "$@"
    ;;
  train | doctor | attempt | sweep | search)
    prepare_with_extras "$1"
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
