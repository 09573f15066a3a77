# shellcheck shell=sh
# Describes the machine, a fact a line. $workdir and $owner_id are set by the host.
# shellcheck disable=SC2154,SC2088
case $workdir in '~' | '~/'*) workdir=$HOME${workdir#'~'} ;; esac
mkdir -p "$workdir"
workdir=$(cd "$workdir" && pwd)
uid=$(id -u)

# These two guard the top folders only, so the umask of jobs and the modes within stay as they are.
# shellcheck disable=SC3067
is_ours() { [ -O "$1" ]; }
make_private() {
    [ -d "$1" ] || (umask 077 && mkdir -p "$1") || return
    # Some file systems have no modes.
    if is_ours "$1"; then chmod go-rwx "$1" 2>/dev/null || :; fi
}

# The workdir itself may be shared. Whoever comes second gets a folder of their own within it.
[ "$workdir" != "$HOME/.schedhost" ] || make_private "$workdir"
(umask 077 && mkdir -p "$workdir/work" "$workdir/cache") 2>/dev/null || :
if [ -d "$workdir/user-$uid/work/$owner_id" ] ||
    ! { is_ours "$workdir/work" || [ -d "$workdir/work/$owner_id" ]; }; then
    if make_private "$workdir/user-$uid" 2>/dev/null; then workdir=$workdir/user-$uid; fi
fi
root=$workdir/work/$owner_id
cache=$(uname -n)
make_private "$root"
# On a share that shows no file as ours, another owner means nothing.
if is_ours "$root" && [ -e "$workdir/cache/$cache" ] && ! is_ours "$workdir/cache/$cache"; then
    cache=$cache-$uid
fi
make_private "$workdir/cache/$cache"
# Release 0.1.0 left these open, also for the other machines that share this workdir.
make_private "$workdir/trash" 2>/dev/null || :
for kit in "$workdir"/cache/*/kit-*/used; do
    [ ! -e "$kit" ] || make_private "${kit%/*/*}"
done
mkdir -p "$root/members" "$root/ended" "$root/mirrors" "$root/belfry"
echo "workdir $workdir"
echo "user $uid:$(id -g)"
echo "cache $cache"
echo "cpus $(unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)"
if [ -r /proc/meminfo ]; then
    sed -n 's/^MemTotal: *\([0-9]*\).*/memory_kib \1/p' /proc/meminfo
else
    echo "memory_kib $(($(sysctl -n hw.memsize 2>/dev/null || echo 0) / 1024))"
fi
[ -z "${SSH_CONNECTION-}" ] || echo "connection $SSH_CONNECTION"
[ -z "${CUDA_VISIBLE_DEVICES+set}" ] || echo "visible $CUDA_VISIBLE_DEVICES"
PATH=$PATH:/sbin:/usr/sbin ip -o address 2>/dev/null | sed 's/^/address /'
