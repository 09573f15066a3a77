# shellcheck shell=sh
# Removes what schedhost left in $workdir and has not used for long. It follows no link.
# shellcheck disable=SC2154
cd "$workdir" || exit
# older DAYS FILE...: removes the folder of each file that is older than that.
older() {
    days=$1
    shift
    find "$@" -prune -mtime "+$days" 2>/dev/null | while IFS= read -r file; do remove "${file%/*}"; done
}
older 7 work/*/ended/*/stopped
older 30 work/*/members/*/stopped
# A job may run for longer than any of these limits.
cat work/*/members/*/uses 2>/dev/null | while IFS= read -r cached; do touch -c "$cached/used"; done
older 30 work/*/mirrors/*/used cache/*/*/used
