# shellcheck shell=sh
# Moves to $workdir/trash what schedhost left there and has not used for long. Moving is quick and
# atomic, so no job ever finds half of something; the host empties the trash afterwards.
# shellcheck disable=SC2154
cd "$workdir" || exit
mkdir -p trash
count=0
# older DAYS FILE...: discards the folder of each file that is older than that.
older() {
    days=$1
    shift
    find "$@" -prune -mtime "+$days" 2>/dev/null | while IFS= read -r file; do
        count=$((count + 1))
        mv "${file%/*}" "trash/$$-$days-$count" || :
    done
}
# These folders have results that could not be downloaded, so only their user removes them.
for file in work/*/*/*/keep; do touch -c "${file%/*}/stopped"; done
older 7 work/*/ended/*/stopped
older 31 work/*/members/*/stopped
find work/*/members/.[0-9]* -prune -mtime +31 -exec rm -f {} + 2>/dev/null || :
# A job or a scheduler may outlast any of these limits, so the caches that they use are refreshed.
{ echo "$kit"; cat work/*/members/*/uses 2>/dev/null; } | while IFS= read -r cached; do
    touch -c "$cached/used"
done
older 30 work/*/mirrors/*/used cache/*/*/used
# Environments are large, and each edit of a package list makes one.
# shellcheck disable=SC2012
ls -t cache/*/env-*/used 2>/dev/null | tail -n +9 | {
    set --
    while IFS= read -r file; do set -- "$@" "$file"; done
    [ $# = 0 ] || older 0 "$@"
}
