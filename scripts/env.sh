# Sourced by the other scripts: `enter EXTRAS` makes .venv, installs the project and activates it.
# `enter EXTRAS lowest` makes .venv-lowest instead, with each package at its bound in setup.cfg.
# TORCH_VERSION chooses torch for either.

enter() {
    local root venv pins wanted stamp
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=$root/.venv${2:+-$2}
    [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
    source "$venv/bin/activate"
    pins=torch==2.13.0
    if [ "${2:-}" = lowest ]; then
        pins=$(sed -n 's/^  *\([A-Za-z0-9._-]*\)>=/\1==/p' "$root/setup.cfg")
    fi
    if [ -n "${TORCH_VERSION:-}" ]; then
        pins=$(sed "s/^torch==.*/torch==$TORCH_VERSION/" <<<"$pins")
    fi
    wanted=$(cat "$root/setup.cfg" "$root/scripts/env.sh" - <<<"$pins" | cksum)
    stamp=$venv/installed-${1:-base}
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $venv" >&2
        echo "$pins" >"$venv/pins.txt"
        python -m pip install --quiet "$(grep ^torch== "$venv/pins.txt")"
        python -m pip install --quiet --constraint "$venv/pins.txt" --editable "$root${1:+[$1]}"
        if [[ ${1:-} == *test* ]]; then  # the last release with DataPipes, for the tests to compare
            python -m pip install --quiet --no-deps --upgrade --target "$venv/datapipes" \
                --python-version 3.11 torchdata==0.9.0
            rm -f "$venv"/datapipes/torchdata/*.so  # its S3 client, which newer Pythons cannot load
        fi
        if [[ ${1:-} == *bench* ]]; then  # its own requirements would replace torch
            python -m pip install --quiet --no-deps litdata
        fi
        echo "$wanted" >"$stamp"
    fi
}
