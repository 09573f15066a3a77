# shellcheck shell=sh
# "UUID PID USER" for each compute process. The user is unknown for a process in another container.
limit=''
! command -v timeout >/dev/null || limit='timeout 30'
apps=$($limit nvidia-smi --query-compute-apps=gpu_uuid,pid --format=csv,noheader,nounits)
[ -z "$apps" ] || echo "$apps" | while IFS=', ' read -r uuid pid; do
    # The MPS server stays when its clients have gone.
    case $(ps -o comm= -p "$pid" 2>/dev/null || :) in nvidia-cuda-mps*) continue ;; esac
    echo "$uuid $pid $(ps -o user= -p "$pid" 2>/dev/null || :)"
done
