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

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "run.sh: aclmpi needs Python 3.11 or newer. Name one in PYTHON." >&2
    exit 2
  fi
  "$python" -m venv "$venv"
fi

# Installs the project with these extras, unless that was done since setup.cfg last changed.
install() {
  local stamp=$venv/.installed-$1
  if ! cmp -s "$root/setup.cfg" "$stamp"; then
    echo "Installing into $venv ($1). The first time takes a few minutes." >&2
    python -m pip install --quiet --editable "$root$2"
    cp "$root/setup.cfg" "$stamp"
  fi
}

install aclmpi ""
if ! { command -v mpirun && python -c 'import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI'; } >/dev/null 2>&1; then
  install mpich "[mpich]"
fi

case ${1:-} in
  setup) ;;
  test)
    install tests "[test]"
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
