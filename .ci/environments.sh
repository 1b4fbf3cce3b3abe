# For `run` and `full`: functions that each make a fresh virtual environment, once, in $scratch.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Otherwise each process that a test starts would compile the source again.
unset PYTHONDONTWRITEBYTECODE

oldest_jax=jax==$(sed -n 's/^ *"jax>=\(.*\)",$/\1/p' pyproject.toml)
exchange=--exchange=$scratch/exchange
# The tests read XLA's optimized program. These flags only skip tuning the machine code after it.
quick_gpu_flags="--xla_gpu_disable_gpuasm_optimizations --xla_backend_optimization_level=0"
quick_gpu_flags+=" --xla_llvm_disable_expensive_passes"

announce() { echo "=== $1, after $SECONDS s"; }

# Prints the path of a Python of version $1. Much of the tests' time is spent in Python itself, and
# conda-forge's builds are faster than pyenv's.
find_python() {
  local conda=$scratch/python$1 python
  if [[ ! -d $conda ]] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$conda" --channel conda-forge "python=$1" >&2 || true
  fi
  for python in "$conda/bin/python" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python "python$1"; do
    "$python" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
  done
  echo "This needs Python $1. Install it, or micromamba, which fetches it." >&2
  return 1
}

# Makes the environment $1, on Python $2, and passes the other arguments to `uv pip install`.
make_environment() {
  local python
  python=$(find_python "$2")
  if [[ ! -d $scratch/uv ]]; then
    "$python" -m pip install --quiet --root-user-action ignore --target "$scratch/uv" uv
  fi
  if [[ ! -d $scratch/$1 ]]; then
    uv venv --quiet --python "$python" "$scratch/$1"
    uv pip install --quiet --python "$scratch/$1" pip "${@:3}"
    "$scratch/$1/bin/python" -c "import importlib.metadata as m; print('$1: jax', m.version('jax'))"
  fi
}
uv() { "$scratch/uv/bin/uv" "$@"; }

make_usual() { make_environment usual 3.11 --editable '.[dev]'; }
make_oldest() { make_environment oldest 3.11 "$oldest_jax" --editable '.[dev]'; }
make_newest() { make_environment newest 3.13 jax --editable '.[dev]'; }
make_gpu() { make_environment gpu 3.13 jax --editable '.[dev,gpu-compiler]'; }

# Runs pytest in the environment $1.
pytest_in() { "$scratch/$1/bin/pytest" "${@:2}"; }
