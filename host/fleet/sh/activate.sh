# shellcheck shell=sh
# Lets an `activate` command work as it does when typed, although no profile has been read.
# shellcheck disable=SC1090,SC1091
{
    [ -n "${BASH_VERSION-}" ] || alias source=.
    conda() { unset -f conda; eval "$("$(find_conda conda)" shell.posix hook)" && conda "$@"; }
    mamba() { unset -f mamba; conda "$@"; }
    micromamba() {
        unset -f micromamba
        eval "$("$(find_conda micromamba)" shell hook -s posix)" && micromamba "$@"
    }
    module() { unset -f module; . /etc/profile; module "$@"; }
}
