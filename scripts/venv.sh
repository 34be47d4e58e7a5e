# Sourced by the scripts beside it: `use_venv EXTRAS [FOLDER [REQUIREMENT...]]` makes a virtual environment if need be,
# in .venv unless told otherwise, installs tritune, and activates it.
use_venv() {
    local folder="${2:-.venv}"
    local stamp="$folder/.installed-$1"
    if [ ! -x "$folder/bin/pip" ]; then
        "${PYTHON:-python3}" -m venv "$folder" || {
            echo "error: cannot make a virtual environment. On Debian or Ubuntu: apt install python3-venv" >&2
            exit 1
        }
    fi
    . "$folder/bin/activate"
    unset PYTHONDONTWRITEBYTECODE # Modules are compiled on first use, which must not happen again in every process.
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing tritune into $folder" >&2
        pip install --quiet --no-compile --editable ".[$1]" "${@:3}"
        cp pyproject.toml "$stamp"
    fi
}
