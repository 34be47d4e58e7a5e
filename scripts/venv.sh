# Sourced by the scripts beside it: `use_venv EXTRAS` makes .venv if need be, installs tritune, and activates it.
use_venv() {
    local stamp=".venv/.installed-$1"
    if [ ! -x .venv/bin/pip ]; then
        "${PYTHON:-python3}" -m venv .venv || {
            echo "error: cannot make a virtual environment. On Debian or Ubuntu: apt install python3-venv" >&2
            exit 1
        }
    fi
    . .venv/bin/activate
    unset PYTHONDONTWRITEBYTECODE # Modules are compiled on first use, which must not happen again in every process.
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing tritune into .venv" >&2
        pip install --quiet --no-compile --editable ".[$1]"
        cp pyproject.toml "$stamp"
    fi
}
