# shellcheck shell=sh disable=SC2086
# Run in a container, with a signal's name as $0. A container ends with its command, so a shell
# that would die of the signal is spared it while a program beneath handles it.
number=1 all='' handlers='' helpers=''
while [ $number -lt 32 ] && [ "$(kill -l $number)" != "$0" ]; do number=$((number + 1)); done
for process in /proc/[0-9]*; do
    pid=${process#/proc/}
    # With --pid=host, the machine's other processes are in sight.
    # shellcheck disable=SC3013
    [ $process/ns/mnt -ef /proc/$$/ns/mnt ] || continue
    read -r name <$process/comm || continue
    case $pid:$name in $$:* | *:docker-init) continue ;; esac
    all="$all $pid"
    caught=$(sed -n 's/^SigCgt:.*\(........\)$/\1/p' $process/status)
    case $((0x${caught:-0} >> (number - 1) & 1)):$name in
        1:*) handlers="$handlers $pid" ;;
        *:sh | *:ash | *:bash | *:dash) ;;
        *) helpers="$helpers $pid" ;;
    esac
done
case $0 in
    INT | QUIT | TERM) handlers=${handlers:+$handlers$helpers} ;;
    CONT) handlers='' ;;
esac
kill -s "$0" ${handlers:-$all} || :
case $0 in INT | QUIT | TERM) kill -s CONT $all || : ;; esac
