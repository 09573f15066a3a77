# shellcheck shell=sh
# Prints the machine's Python and its installers' settings, in sections that each end with a NUL.
config=${XDG_CONFIG_HOME:-$HOME/.config}
section() { cat "$@" 2>/dev/null || :; printf '\0'; }
{ command -v python3 || :; python3 -V 2>&1 || :; } | section
# Paths to caches and active environments do not change what gets installed.
env | grep -E '^(PIP_|UV_|POETRY_|PDM_|CONDA_CHANNEL|CONDARC=|SSL_CERT_FILE=)' |
    grep -vE '^[A-Z_]*(CACHE_DIR|ACTIVE|RECURSION_DEPTH)=' | LC_ALL=C sort | section
section /etc/uv/uv.toml "$config/uv/uv.toml" "${UV_CONFIG_FILE:-/dev/null}"
section /etc/conda/.condarc "$HOME/.condarc" "$HOME/.mambarc" "${CONDARC:-/dev/null}"
# These are pip's files, from the weakest to the strongest.
[ "${PIP_CONFIG_FILE-}" != /dev/null ] || exit 0
set -- /etc/xdg/pip/pip.conf /etc/pip.conf '/Library/Application Support/pip/pip.conf'
[ -f "${PIP_CONFIG_FILE-}" ] ||
    set -- "$@" "$HOME/.pip/pip.conf" "$config/pip/pip.conf" "$HOME/Library/Application Support/pip/pip.conf"
for file in "$@" "${PIP_CONFIG_FILE-}"; do
    [ ! -f "$file" ] || section "$file"
done
