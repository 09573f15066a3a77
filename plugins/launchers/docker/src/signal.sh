# shellcheck shell=sh disable=SC2086,SC3013
# This runs in a container, with a signal's name as $0.
#
# A program that handles a stop signal must get it alone. Its children would die of it, as a
# DataLoader's workers do. A shell above it would die too, and take the container with it, and a
# launcher would pass the signal on. The agent has the same rules in process/signalling.rs.
signal=$0
number=1
while [ $number -lt 32 ] && [ "$(kill -l $number)" != "$signal" ]; do number=$((number + 1)); done

# has LIST PID
has() { case "$1 " in *" $2 "*) ;; *) return 1 ;; esac; }

# catches PID NUMBER
catches() {
    caught=$(sed -n 's/^SigCgt:.*\(........\)$/\1/p' /proc/$1/status)
    [ $((0x${caught:-0} >> ($2 - 1) & 1)) = 1 ]
}

# Prints the name of a process's program, or of the script or module that a Python runs.
program() {
    tr '\0' '\n' </proc/$1/cmdline | sed '/^-/d; s|.*/||' | sed '1{/^python/d;}' | sed 1q
}

children() {
    for pair in $parents; do
        [ ${pair%:*} != $1 ] || echo ${pair#*:}
    done
}

# Succeeds if a process only waits for a handler below it. That is also assumed of a Python that
# starts further Pythons, but not of a trainer that starts a logging service.
wraps_handler() (
    ! has "$handlers" $1 || exit
    for child in $(children $1); do
        has "$handlers" $child || wraps_handler $child || continue
        ! has "$shells$launchers" $1 || exit 0
        ! has "$shells$launchers" $child || exit 0
        ! [ /proc/$1/exe -ef /proc/$child/exe ] || exit 0
    done
    exit 1
)

# Prints the processes that get a stop signal, among this one and those below it.
choose() {
    if has "$handlers" $1; then
        echo $1
        # A shell runs its trap only once its foreground command has ended.
        has "$shells" $1 || return 0
    elif ! wraps_handler $1; then
        # A handler would get EPIPE from a `tee` that has gone.
        [ -z "$handlers" ] || [ ! -p /proc/$1/fd/0 ] || return 0
        echo $1
    fi
    for child in $(children $1); do
        choose $child
    done
}

all='' parents='' catchers='' handlers='' shells='' launchers=''
for process in /proc/[0-9]*; do
    pid=${process#/proc/}
    # With --pid=host, the machine's other processes are in sight.
    [ $process/ns/mnt -ef /proc/$$/ns/mnt ] || continue
    read -r name <$process/comm || continue
    case $pid:$name in $$:* | *:docker-init) continue ;; esac
    all="$all $pid"
    parent=$(sed -n 's/^PPid:[^0-9]*//p' $process/status)
    parents="$parents ${parent:-0}:$pid"
    ! catches $pid $number || catchers="$catchers $pid"
    case $name:$(program $pid) in
        # A DataLoader's worker handles TERM only to die of it.
        pt_data_worker:*) continue ;;
        *:sh | *:ash | *:bash | *:dash | *:ksh | *:zsh)
            shells="$shells $pid"
            # Shells catch INT even without a trap.
            catches $pid 15 || continue
            ;;
        *:accelerate | *:accelerate.commands.launch | *:deepspeed | *:deepspeed.launcher.launch | \
            *:horovodrun | *:hydra_pmi_proxy | *:make | *:mpiexec | *:mpiexec.hydra | *:mpirun | \
            *:orted | *:orterun | *:pixi | *:prted | *:prterun | *:time | *:torchrun | *:uv | \
            *:torch.distributed.launch | *:torch.distributed.run | *:xargs)
            launchers="$launchers $pid"
            continue
            ;;
    esac
    ! has "$catchers" $pid || handlers="$handlers $pid"
done

case $signal in
    INT | QUIT | TERM)
        chosen=''
        for root in $parents; do
            has "$all" ${root%:*} || chosen="$chosen $(choose ${root#*:})"
        done
        kill -s "$signal" $chosen || :
        kill -s CONT $all || :
        ;;
    CONT) kill -s CONT $all || : ;;
    *) kill -s "$signal" ${catchers:-$all} || : ;;
esac
