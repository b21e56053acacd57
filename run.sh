#!/usr/bin/env bash
# Sets up .venv, then:
#   ./run.sh                          runs the default job on 2 ranks (RANKS=4 for more)
#   ./run.sh CONFIG [KEY=VALUE ...]   runs another config
#   ./run.sh test [PYTEST ARGUMENTS]  runs the tests
#   ./run.sh setup                    does nothing more
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
export PATH=$venv/bin:$PATH

# Open MPI refuses root, as in a container, and more ranks than cores. Other MPIs ignore these.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

# Prints why the lock has no wheels for this Python, if it has none. Python 2 can run it too.
obstacle='
import platform, sys
if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    print("this is Python %d.%d, and the install needs 3.11 to 3.14." % sys.version_info[:2])
elif (sys.platform, platform.machine()) == ("darwin", "x86_64"):
    print("PyTorch has no build for Intel Macs, so the install needs an arm64 Python.")
'

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  reason=$("$python" -c "$obstacle") || reason="$python does not run, and aclmpi needs a Python."
  if [[ $reason ]]; then
    echo "run.sh: $reason Name one in PYTHON." >&2
    exit 2
  fi
  "$python" -m venv "$venv"
fi

# Installs the project and the extras named from requirements/lock.txt, unless that was done.
install() {
  "$venv/bin/python" "$root/scripts/install.py" "$@"
}

has_mpi() {
  command -v mpirun && python -c 'import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI'
}

install
if ! has_mpi >/dev/null 2>&1; then
  # The user may have removed the wheel since it was installed.
  [[ -e $venv/bin/mpirun ]] || rm -f "$venv/.installed-mpich"
  install mpich
fi

case ${1:-} in
  setup) ;;
  test)
    install test
    cd "$root"
    exec python -m pytest "${@:2}"
    ;;
  *)
    if [[ $# == 0 || $1 == -* || ($1 == *=* && ! -e $1) ]]; then
      set -- "$root/configs/default.yaml" "$@"
    fi
    exec mpirun -n "${RANKS:-2}" "$venv/bin/aclmpi" run "$@"
    ;;
esac
