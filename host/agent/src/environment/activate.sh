# shellcheck shell=sh disable=SC1090,SC1091,SC2154
# Runs the user's own shell text, which is an `activate` command or the hooks of a conda environment,
# and then the arguments. No profile has been read, so it supplies what a profile would define.
[ -n "${BASH_VERSION-}" ] || alias source=.
schedhost_require() {
    [ -n "$1" ] || {
        echo "cannot find $2 on this machine; install it, or set \`environment\` or \`activate\`" >&2
        return 1
    }
}
conda() {
    unset -f conda
    schedhost_require "$SCHEDHOST_ACTIVATION_CONDA" conda &&
        eval "$("$SCHEDHOST_ACTIVATION_CONDA" shell.posix hook)" && conda "$@"
}
mamba() {
    unset -f mamba
    conda "$@"
}
micromamba() {
    unset -f micromamba
    schedhost_require "$SCHEDHOST_ACTIVATION_MICROMAMBA" micromamba &&
        eval "$("$SCHEDHOST_ACTIVATION_MICROMAMBA" shell hook -s posix)" && micromamba "$@"
}
module() {
    unset -f module
    . /etc/profile
    module "$@"
}

# This is a function, so that a sourced script does not see the arguments.
schedhost_activate() {
    if [ -n "${SCHEDHOST_ACTIVATION_COMMAND+set}" ]; then
        eval "$SCHEDHOST_ACTIVATION_COMMAND"
        return
    fi
    for schedhost_hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
        . "$schedhost_hook" || :
    done
}
schedhost_activate >/dev/null || {
    echo "error: the \`activate\` command failed" >&2
    exit 1
}
exec "$@"
