#!/usr/bin/env bash
# Pins what .venv holds, after an upgrade has passed the tests.
set -euo pipefail
cd "$(dirname "$0")/.."
{
    echo "# The tested versions. The CUDA libraries are left to torch and DALI, whose builds differ."
    .venv/bin/pip freeze --exclude-editable | sed 's/+.*//' |
        awk '!/^(nvidia-|cuda-|triton)/ || /^nvidia-(dali|ml-py)/'
} >constraints.txt
