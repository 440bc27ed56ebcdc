# shellcheck shell=bash disable=SC2034
# How a task enters the container that CONT names. It sets:
#   srun_options, wrapper    what goes before the task's command
#   root, data, logs         the installation, DATADIR and LOGDIR as the task sees them

choose_runtime() {
    srun_options=() wrapper=() root=$TRAINMARK_ROOT data=${DATADIR:-} logs=$LOGDIR
    [[ -n ${CONT:-} ]] || return 0

    local name mounts=$LOGDIR:/results
    for name in DATADIR LOGDIR; do
        [[ ${!name:-} != *[,:]* ]] ||
            fail "$name has a comma or colon, which a mount cannot. Use a folder without."
    done
    [[ -z ${DATADIR:-} ]] || mounts+=",$DATADIR:/data:ro"
    # A platform file keeps its path inside.
    [[ ! -f $DGXSYSTEM ]] || mounts+=",$DGXSYSTEM:$DGXSYSTEM:ro"
    mounts+=${MOUNTS:+,$MOUNTS}
    root=/opt/trainmark data=${DATADIR:+/data} logs=/results

    if [[ -z ${CONT_RUNTIME:-} ]]; then
        CONT_RUNTIME=pyxis
        [[ $CONT != *.sif && $CONT != *://* ]] || CONT_RUNTIME=apptainer
    fi
    case $CONT_RUNTIME in
        pyxis)
            # The name lets later steps reuse the imported image.
            srun_options=("--container-image=$CONT" "--container-name=trainmark_$SLURM_JOB_ID"
                "--container-mounts=$mounts" --container-workdir=/results
                --no-container-mount-home)
            ;;
        apptainer)
            wrapper=(apptainer exec --nv --no-eval --no-home --pwd /results --bind "$mounts" "$CONT")
            ;;
        *) fail "CONT_RUNTIME is $CONT_RUNTIME. Set it to pyxis or apptainer." ;;
    esac
    wrapper+=(env -u TRAINMARK_PYTHON)
}
