#!/usr/bin/env bash
# Creates .venv and installs trainmark into it. PYTHON and TORCH_INDEX override what is detected.
set -euo pipefail
cd "$(dirname "$0")/.."

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "trainmark needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
    return 2
}

index=${TORCH_INDEX:-$(scripts/torch_index.sh)}
[[ $index != pypi ]] || index=""
wanted="$index $(cat pyproject.toml constraints.txt | cksum)"
installed=$(cat .venv/installed 2>/dev/null || true)
[[ $installed != "$wanted" ]] || exit 0

if [[ ! -x .venv/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv .venv
fi
pip=(.venv/bin/python -m pip)
# Builds of one torch release share a version, so pip would keep the wrong one.
if [[ -n $installed && ${installed%% *} != "$index" ]]; then
    "${pip[@]}" uninstall --yes torch torchvision
fi
if [[ -n $index ]]; then
    "${pip[@]}" install --index-url "$index" --constraint <(grep '^torch' constraints.txt) \
        torch torchvision
fi
"${pip[@]}" install --constraint constraints.txt --editable '.[dev]'
echo "$wanted" >.venv/installed
