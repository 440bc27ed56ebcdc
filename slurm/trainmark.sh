#!/usr/bin/env bash
# Runs the trainmark command of this checkout, installation or image.
set -euo pipefail
TRAINMARK_ROOT=$(cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=slurm/common.sh
source "$TRAINMARK_ROOT/slurm/common.sh"
find_python
exec "$TRAINMARK_PYTHON" -P -m trainmark "$@"
