# shellcheck shell=sh
# Describes the machine, a fact a line. $workdir and $own are set by the host.
# shellcheck disable=SC2154,SC2088
case $workdir in '~' | '~/'*) workdir=$HOME${workdir#'~'} ;; esac
mkdir -p "$workdir/work" "$workdir/cache"
workdir=$(cd "$workdir" && pwd)
root=$workdir/work/$own
# shellcheck disable=SC2174
mkdir -p -m 700 "$root"
mkdir -p "$root/members" "$root/ended" "$root/mirrors" "$root/belfry"
echo "workdir $workdir"
echo "user $(id -u):$(id -g)"
echo "host $(uname -n)"
echo "cpus $(unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)"
if [ -r /proc/meminfo ]; then
    sed -n 's/^MemTotal: *\([0-9]*\).*/memory_kib \1/p' /proc/meminfo
else
    echo "memory_kib $(($(sysctl -n hw.memsize 2>/dev/null || echo 0) / 1024))"
fi
[ -z "${SSH_CONNECTION-}" ] || echo "connection $SSH_CONNECTION"
[ -z "${CUDA_VISIBLE_DEVICES+set}" ] || echo "visible $CUDA_VISIBLE_DEVICES"
PATH=$PATH:/sbin:/usr/sbin ip -o address 2>/dev/null | sed 's/^/address /'
limit=''
! command -v timeout >/dev/null || limit='timeout 30'
if gpus=$($limit nvidia-smi --query-gpu=index,uuid,memory.total,name --format=csv,noheader,nounits 2>&1); then
    echo "$gpus" | sed 's/^/gpu /'
    $limit nvidia-smi -L 2>/dev/null | sed 's/^/listed /'
elif [ $? = 124 ]; then
    fail 'nvidia-smi hangs'
elif command -v nvidia-smi >/dev/null; then
    echo "gpu_fault $gpus" | head -n 1
fi
