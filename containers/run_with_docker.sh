#!/usr/bin/env bash
# Runs NEXP trials on this machine in the image CONT, then checks and scores them.
# It reads the same variables as slurm/run.sub. See docs/containers.md.
set -euo pipefail
TRAINMARK_ROOT=$(cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=slurm/common.sh
source "$TRAINMARK_ROOT/slurm/common.sh"

[[ -n ${CONT:-} ]] || fail "CONT is not set. Name the image, or call run_and_time.sh directly."
prepare_job
((${DGXNNODES:-1} == 1)) || fail "DGXNNODES is $DGXNNODES. Use slurm/run.sub for several nodes."
job=${JOB_NAME:-${BENCHMARK}_$(date +%Y%m%d-%H%M%S)}

# --mount is a line of CSV, so a quoted field can hold any path.
mount() {
    options+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\"${3:+,$3}")
}

# The caller's user id has no name in the image, and torch asks for one.
options=(--rm --init --ipc=host --ulimit memlock=-1 --ulimit stack=67108864
    --user "$(id -u):$(id -g)" --env HOME=/tmp --env "USER=${USER:-trainmark}")
[[ ${DGXSYSTEM^^} == CPU ]] || options+=(--gpus all)
mount "$LOGDIR" /results
[[ -z ${DATADIR:-} ]] || mount "$DATADIR" /data readonly
if [[ -f $DGXSYSTEM ]]; then
    DGXSYSTEM=$(realpath -- "$DGXSYSTEM")
    mount "$DGXSYSTEM" "$DGXSYSTEM" readonly
fi
IFS=, read -ra extra_mounts <<<"${MOUNTS:-}"
for extra in "${extra_mounts[@]}"; do
    options+=(--volume "$extra")
done
for name in DGXSYSTEM DGXNGPU NEXP SEED CLEAR_CACHES EXTRA_PARAMS EXTRA_CONFIG CUDA_VISIBLE_DEVICES; do
    [[ -z ${!name+set} ]] || options+=(--env "$name=${!name}")
done
options+=(--env "DATADIR=${DATADIR:+/data}" --env "LOGDIR=/results/$job")

status=0
docker run "${options[@]}" "$CONT" "/opt/trainmark/benchmarks/$BENCHMARK/run_and_time.sh" "$@" ||
    status=$?
# After success, not_converged or diverged there is something to score.
if [[ $status == [034] ]]; then
    docker run "${options[@]}" "$CONT" trainmark score --check "/results/$job" || ((status)) || status=1
fi
exit "$status"
