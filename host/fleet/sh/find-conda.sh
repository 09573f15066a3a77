# shellcheck shell=sh
# find_conda NAME...: the first of these programs, on PATH or where its installer puts it.
find_conda() {
    for name do
        for program in "$(command -v "$name")" "$HOME"/miniconda*/bin/"$name" \
            "$HOME"/anaconda*/bin/"$name" "$HOME"/m*forge*/bin/"$name" \
            "$HOME/.local/bin/$name" "/opt/conda/bin/$name" "/opt/miniforge3/bin/$name" \
            /opt/*conda*/bin/"$name"; do
            case $program in /*) [ ! -x "$program" ] || { echo "$program"; return; } ;; esac
        done
    done
    echo "cannot find $* on this machine; install it, or set \`environment\` or \`activate\`" >&2
    echo false
}
