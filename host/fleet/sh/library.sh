# shellcheck shell=sh
# Loaded into each of the host's shells on a machine. POSIX sh, with Linux's /proc where it exists.
# Starting a program is most of what a short job costs, so its way uses builtins where it can, and
# LC_ALL=C, which spares a program the loading of a locale.
exec 3>&1
unset CDPATH
# The mark of no member: see `has_no_descendants`.
# shellcheck disable=SC3045
ulimit -S -m 2251799813685248 2>/dev/null
cd || cd / || exit

# A cloud adapter's boot script saves the image's variables in this file. Each request loads it
# anew, because the first login may come before it is written. `command` survives a syntax error.
environment_file=$HOME/.schedhost-environment
load_environment() {
    # shellcheck disable=SC1090
    [ ! -f "$environment_file" ] || command . "$environment_file" </dev/null >/dev/null 2>&1 || :
    # WSL keeps nvidia-smi here, and leaves the folder off the PATH of an SSH session.
    [ ! -d /usr/lib/wsl/lib ] || PATH=$PATH:/usr/lib/wsl/lib
}

# request BOUNDARY SCRIPT: the script's output, then its status and stderr between boundaries.
request() {
    stderr_text=$({ load_environment; set -e; eval "$2"; } 2>&1 >&3 3>&- </dev/null)
    printf '%s%s %s%s' "$1" "$?" "$stderr_text" "$1"
}

# receive BOUNDARY SCRIPT: the same for a script that reads a payload, which the host sends after
# the first boundary. On failure the shell ends, or it would run the rest of the payload.
receive() {
    printf '%s' "$1"
    stderr_text=$({ set -e; eval "$2"; } 2>&1 >&3 3>&-)
    status=$?
    printf '%s%s %s%s' "$1" "$status" "$stderr_text" "$1"
    [ "$status" = 0 ] || exit
}

fail() {
    printf '%s\n' "$1" >&2
    exit 1
}

# A record of `list_files` begins with `//`, which no path contains, so a name may have newlines.
# The record of a shared file has no ctime, since each new hard link changes that.
# shellcheck disable=SC2034
if stat -c %s / >/dev/null 2>&1; then
    sizes() { LC_ALL=C stat -L -c %s "$@"; }
    stat_option=-c stat_record='//%f %s %i %y %z/%n' shared_record='//%f %s %i %y/%n'
else
    sizes() { stat -L -f %z "$@"; }
    stat_option=-f stat_record='//%Xp %z %i %Fm %Fc/%N' shared_record='//%Xp %z %i %Fm/%N'
fi

# write_in_place FILE TEXT: for a file that nobody reads yet.
write_in_place() {
    printf '%s' "$2" 2>/dev/null >"$1" || { rm -f "$1"; fail "cannot write $1 (is the disk full?)"; }
}

# replace_file FILE TEXT: replaces FILE, whole or not at all.
replace_file() {
    write_in_place "$1.$$" "$2"
    mv -f "$1.$$" "$1"
}

remove() {
    LC_ALL=C rm -rf -- "$@" 2>/dev/null ||
        { chmod -R u+rwX -- "$@" 2>/dev/null || :; rm -rf -- "$@"; }
}

# With `&` a job would ignore INT and QUIT for good, so that is the last resort.
if setsid -fw true 2>/dev/null; then
    detach() { exec setsid -f "$@"; }
elif command -v setsid >/dev/null; then
    detach() { setsid setsid "$@"; } # The second leads a process group, and so has to fork.
else
    detach() { (set -m; nohup "$@" &) }
fi

# supervise SUPERVISOR ARGUMENT...: starts supervise.sh, as the last act of a subshell.
supervise() {
    set -- "$@" ${LC_ALL+"$LC_ALL"}
    export LC_ALL=C
    detach sh "$@"
}

boot=-
[ ! -r /proc/sys/kernel/random/boot_id ] || read -r boot </proc/sys/kernel/random/boot_id

# is_alive PID START BOOT: whether that very process runs, and not another with its number.
is_alive() {
    [ "$2" != - ] || { kill -0 "$1" 2>/dev/null; return; }
    [ "$3" = "$boot" ] && { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return
    # shellcheck disable=SC2086
    set -- "$2" ${stat##*) }
    [ "$2" != Z ] && [ "${21}" = "$1" ]
}

# poll FOLDER...: the uptime; "MARK ALIVE CODE UPTIME GAP" for each process; then four sizes each,
# unless all are 0. The order matters: a process that is seen dead has written all that it ever will.
poll() {
    now=-
    [ ! -r /proc/uptime ] || read -r now _ </proc/uptime
    echo "$now"
    written=''
    for folder do
        shift
        mark='' alive=0 gap=0 code='' ended=''
        if [ -s "$folder/pid" ]; then
            over=''
            { read -r pid start start_boot mark && read -r over; } <"$folder/pid" || :
            if [ -z "$over" ] && is_alive "$pid" "$start" "$start_boot"; then alive=1; fi
            [ ! -s "$folder/status" ] || read -r code ended <"$folder/status" || :
            [ "$start_boot" = "$boot" ] || ended=''
        elif [ -e "$folder/outside" ]; then
            alive=1 # On a node of an external scheduler.
        fi
        [ ! -e "$folder/gap" ] || gap=1
        echo "${mark:--} $alive ${code:--} ${ended:--} $gap"
        for file in "$folder/stdout" "$folder/stderr" "$folder/exchange/messages" \
            "$folder/exchange/throughput"; do
            if [ -f "$file" ] && [ -s "$file" ]; then written=1; else file=/dev/null; fi
            set -- "$@" "$file"
        done
    done
    [ -z "$written" ] || sizes "$@"
}

# exempt FOLDER: for the rest of the request, `descendants` leaves out that process's group.
exempt_groups=' '
exempt() { ! read -r pid _ <"$1/pid" || exempt_groups="$exempt_groups$pid "; }
is_exempt() { case $exempt_groups in *" $1 "*) ;; *) return 1 ;; esac; }

# descendants MARK MEMBER: the processes that a member started, even those that have detached.
# supervise.sh marks them twice: in the environment, and in a resource limit that Linux ignores,
# which survives `env -i`, setsid and double forks. Without /proc, the process group has to do.
descendants() {
    if [ ! -d /proc/self ]; then
        for file in "$2"/*/pid; do
            { [ -s "$file" ] && read -r pid _ <"$file"; } || continue
            is_exempt "$pid" || pgrep -g "$pid" | grep -vx "$pid" || :
        done
        return
    fi
    seen=' '
    for file in $(SCHEDHOST_MARK='' LC_ALL=C grep -ls -e "^Max resident set  *$(($1 * 1024)) " \
        -e "SCHEDHOST_MARK=$1" /proc/[0-9]*/limits /proc/[0-9]*/environ || :); do
        pid=${file#/proc/} pid=${pid%/*}
        case $seen in *" $pid "*) continue ;; esac
        seen="$seen$pid "
        { read -r stat <"/proc/$pid/stat" && kill -0 "$pid"; } 2>/dev/null || continue
        # A zombie holds nothing, unless some of its threads still run.
        # shellcheck disable=SC2086
        set -- "$1" ${stat##*) }
        [ "$2" = Z ] && [ "${19}" -le 1 ] || is_exempt "$4" || echo "$pid"
    done
}

# read_pid_and_uptime: sets $latest to the pid of this subshell, and $now to the seconds since boot.
read_pid_and_uptime() {
    { read -r latest _ </proc/self/stat && IFS=. read -r now _ </proc/uptime; } 2>/dev/null
}

# has_no_descendants MARK MEMBER: a quick proof that a member has no descendant, for one so young that pids
# cannot have come full circle: each process that is younger still bears some other mark.
has_no_descendants() {
    { read -r pid began start_boot <"$2/begun"; } 2>/dev/null && read_pid_and_uptime && [ "$start_boot" = "$boot" ] &&
        [ $((now - began)) -le 1 ] && [ "$pid" -lt "$latest" ] && [ $((latest - pid)) -le 300 ] ||
        return
    own=$(($1 * 1024))
    while [ $((pid += 1)) -lt "$latest" ]; do
        { [ -d "/proc/$pid" ] && read -r stat <"/proc/$pid/stat"; } 2>/dev/null || continue
        # shellcheck disable=SC2086
        set -- ${stat##*) }
        # A mark has 19 digits as a limit in bytes, and "unlimited" has 20.
        case ${23-} in "$own") return 1 ;; [234]??????????????????) ;; *) return 1 ;; esac
    done
}

# signal_descendants MARK MEMBER SIGNAL: signals them all, and prints how many there were. Signal 0 only counts.
signal_descendants() {
    if has_no_descendants "$1" "$2"; then echo 0; return; fi
    member=$2 signal=$3
    # shellcheck disable=SC2046
    set -- $(descendants "$1" "$2")
    if [ $# != 0 ] && [ "$signal" != 0 ]; then
        # What it was writing cannot be trusted.
        [ "$signal" != KILL ] || true >"$member/killed" || :
        kill -s "$signal" "$@" 2>/dev/null || :
        kill -s CONT "$@" 2>/dev/null || :
    fi
    echo $#
}

# notify MARK MEMBER SIGNAL: signals those that handle the signal, which spares a wrapping shell
# and helpers that would die of it; or all, if none does.
notify() {
    all=$(descendants "$1" "$2") handlers='' number=1
    while [ "$number" -lt 32 ] && [ "$(kill -l "$number" 2>/dev/null)" != "$3" ]; do
        number=$((number + 1))
    done
    for pid in $all; do
        caught=$(sed -n 's/^SigCgt:.*\(........\)$/\1/p' "/proc/$pid/status" 2>/dev/null) || :
        [ $((0x${caught:-0} >> (number - 1) & 1)) = 0 ] || handlers="$handlers $pid"
    done
    [ "$3" != CONT ] || handlers=''
    # shellcheck disable=SC2086
    [ -z "$all" ] || kill -s "$3" ${handlers:-$all} 2>/dev/null || :
}
