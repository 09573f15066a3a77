# shellcheck shell=sh
# supervise.sh FOLDER MEMBER MARK BELL SCRIPT [LC_ALL]: runs a script, unless one has ever been run
# in FOLDER, and records how it ended. The host waits for stdout to close, which happens once the
# folder is claimed.
folder=$1 member=$2 mark=$3 bell=$4 schedhost_script=$5 locale=${6+=$6}
cd "$folder" || exit

start=- boot=-
if [ -r /proc/$$/stat ]; then
    read -r stat </proc/$$/stat
    # shellcheck disable=SC2086
    set -- ${stat##*) }
    start=${20}
    [ ! -r /proc/sys/kernel/random/boot_id ] || read -r boot </proc/sys/kernel/random/boot_id
fi

# The claim: of all who try, one creates this file. On a full disk it gives the claim up again.
set -C
# shellcheck disable=SC2094
{ { echo "$$ $start $boot $mark" || { rm -f pid; exit 1; }; } >pid; } 2>/dev/null || exit 0
set +C
# Takes its disk block now, so that a job which fills the disk still gets its exit code.
echo '-                       ' >status
exec </dev/null >/dev/null 2>&1

ring() { [ ! -p "$bell" ] || echo 1<>"$bell"; }

run() {
    trap : HUP INT QUIT TERM USR1 USR2
    (
        # shellcheck disable=SC3045
        ulimit -S -m "$mark"
        export SCHEDHOST_MARK="$mark"
        # Only now that it is marked: a stop either finds it or is seen here.
        [ -d "$member" ] && [ ! -e "$member/stopped" ] || exit 143
        if [ -n "$locale" ]; then LC_ALL=${locale#=}; else unset LC_ALL; fi
        exec >&3 2>&4 3>&- 4>&-
        # shellcheck disable=SC1090
        . "$schedhost_script"
    )
    code=$? ended=-
    [ ! -r /proc/uptime ] || read -r ended _ </proc/uptime
    echo "$code $ended" 1<>status
    # A descendant may keep the logs open, and the last ring back. A failure cannot wait for a poll.
    [ "$code" = 0 ] || ring
}

# Logs pass through pipes, because `echo >/dev/stderr` would truncate a file.
record() {
    trap '' HUP INT QUIT TERM USR1 USR2
    # A full disk costs part of the log, and not the job.
    until cat >>"$1"; do
        true >>gap
        [ -w "$1" ] || exec cat >/dev/null
    done
}

trap : HUP INT QUIT TERM USR1 USR2
{ run 4>&1 >/dev/null | record stderr 3>&-; } 3>&1 | record stdout
echo over >>pid
ring
