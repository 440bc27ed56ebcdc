# shellcheck shell=bash disable=SC2034
# Reads the options of the batch scripts that pass theirs on to a trainmark command.
# What the options name keeps its full path in a container. Source it after common.sh.

# Usage: prepare_command COMMAND ARGUMENTS...
# Reads the arguments and EXTRA_PARAMS, and creates the output's folder, which is `job` in LOGDIR.
prepare_command() {
    local command=$1 extra
    shift
    out=""
    check_numbers
    flatten_arrays
    # xargs splits words as a shell does, but evaluates nothing.
    mapfile -d '' extra < <(xargs --no-run-if-empty printf '%s\0' <<<"${EXTRA_PARAMS:-}")
    wait $! || fail "EXTRA_PARAMS cannot be split into words. Check its quotes."
    read_options "${extra[@]}" "$@"
    out=${out:-$(realpath -m -- "${LOGDIR:-results}/${JOB_NAME:-${command}_$SLURM_JOB_ID}")}
    LOGDIR=$(dirname -- "$out") job=$(basename -- "$out") DATADIR="" DGXSYSTEM=${DGXSYSTEM:-}
    mkdir -p -- "$out" || fail "$out cannot be created. Choose another LOGDIR."
    [[ ! -f $DGXSYSTEM ]] || DGXSYSTEM=$(realpath -- "$DGXSYSTEM")
    options=(${DGXSYSTEM:+"--platform=$DGXSYSTEM"} "${options[@]}")
}

# Sets `options`, `out` and `devices`, and takes --platform as DGXSYSTEM.
read_options() {
    local storage=""
    options=() devices=${DGXNGPU:-}
    while (($#)); do
        if [[ $1 =~ ^--(out|platform|devices|data|weights|model|benchmarks|expect|baseline|storage|write-expect|set)= ]]; then
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
        fi
        case $1 in
            --out) out=$(realpath -m -- "${2:-}") || fail "--out needs a folder." ;;
            --platform) DGXSYSTEM=${2:-} ;;
            --devices) devices=${2:-} ;;
            --expect | --baseline)
                [[ -e ${2:-} ]] || fail "$1 ${2:-} does not exist. Check the path."
                options+=("$1" "$(realpath -- "$2")")
                mount_in_place "$1" "${options[-1]}" :ro
                if [[ $1 == --expect ]]; then
                    storage=${storage:-$(path_in "${options[-1]}" path)}
                    mount_model "$(path_in "${options[-1]}" model)"
                fi
                ;;
            --data | --weights) add_input "$1" "${2:-}" ;;
            --model)
                options+=("$1")
                add_model "" "${2:-}"
                ;;
            --set)
                options+=("$1")
                if [[ ${2:-} == model=* ]]; then add_model model= "${2#*=}"; else options+=("${2:-}"); fi
                ;;
            --benchmarks)
                options+=("$1")
                add_benchmarks "${2:-}"
                ;;
            --storage)
                [[ -d ${2:-} ]] || fail "$1 ${2:-} is no folder. Check the path."
                storage=$(realpath -- "$2")
                options+=("$1" "$storage")
                ;;
            --write-expect)
                [[ -d $(dirname -- "${2:-}") && -n ${2:-} ]] || fail "$1 needs a file in a folder that exists."
                options+=("$1" "$(realpath -m -- "$2")")
                mount_in_place "$1" "$(dirname -- "${options[-1]}")"
                ;;
            *)
                add_benchmarks "$1"
                shift
                continue
                ;;
        esac
        shift 2 || fail "$1 needs a value."
    done
    [[ ! -d $storage ]] || mount_in_place "The storage" "$storage"
}

# Usage: add_input OPTION VALUE. A value that is no path, such as a name on the hub, stays as it is.
add_input() {
    if [[ ! -e $2 && ! -e $2.idx ]]; then
        options+=("$1" "$2")
        return
    fi
    options+=("$1" "$(realpath -ms -- "$2")")
    local folder=${options[-1]}
    # A file may need those beside it.
    [[ -d $folder ]] || folder=$(dirname -- "$folder")
    mount_in_place "$1" "$folder" :ro
}

# Usage: add_model PREFIX NAME. A name that is no path stays as it is.
add_model() {
    local model=$2
    [[ ! -e $model ]] || model=$(realpath -ms -- "$model")
    options+=("$1$model")
    mount_model "$model"
}

# Mounts the config alone. That also serves for one in the hub's cache, which links elsewhere.
mount_model() {
    local config=$1
    [[ ! -d $config ]] || config=$config/config.json
    [[ ! -f $config ]] || mount_in_place --model "$config" :ro
}

# Adds a word. For a container, it gives the full path of each benchmark's folder that it lists.
add_benchmarks() {
    local name names listed=""
    if [[ -z ${CONT:-} || $1 == *$'\n'* ]]; then
        options+=("$1")
        return
    fi
    IFS=, read -ra names <<<"$1,"
    for name in "${names[@]}"; do
        if [[ -f $name/benchmark.toml ]] && ! is_built_in "$name"; then
            name=$(realpath -- "$name")
            mount_in_place "A benchmark's folder" "$name" :ro
        fi
        listed+=$name,
    done
    options+=("${listed%,}")
}

# Usage: path_in FILE KEY. Prints the key's first value in a TOML file that is a plain, absolute path.
path_in() {
    sed -nE "s|^\s*$2\s*=\s*[\"'](/[^\"'\\]*)[\"'].*|\1|p" "$1" 2>/dev/null | head -n 1
}
