# Sourced by the other scripts: `enter EXTRAS` makes .venv, installs the project and activates it.

enter() {
    local root venv wanted stamp
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=$root/.venv
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    source "$venv/bin/activate"
    wanted=$(cat "$root/setup.cfg" "$root/scripts/env.sh" | cksum)
    stamp=$venv/installed-${1:-base}
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $venv" >&2
        python -m pip install --quiet torch==2.13.0
        python -m pip install --quiet --editable "$root${1:+[$1]}"
        if [[ ${1:-} == *test* ]]; then  # the last release with DataPipes, for the tests to compare
            python -m pip install --quiet --no-deps --upgrade --target "$venv/datapipes" torchdata==0.9.0
        fi
        if [[ ${1:-} == *bench* ]]; then  # its own requirements would replace torch
            python -m pip install --quiet --no-deps litdata
        fi
        echo "$wanted" >"$stamp"
    fi
}
