# shellcheck shell=sh
# Lists the machine's GPUs, a fact a line, or says why it cannot.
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
