# shellcheck shell=sh
# Prints "USER, UUID, PID, MIB, COMMAND" for each compute process. The user is empty for a process in
# another container.
limit=''
! command -v timeout >/dev/null || limit='timeout 30'
apps=$($limit nvidia-smi --query-compute-apps=gpu_uuid,pid,used_memory,process_name --format=csv,noheader,nounits)
[ -z "$apps" ] || printf '%s\n' "$apps" | while IFS=', ' read -r uuid pid rest; do
    printf '%s, %s, %s, %s\n' "$(ps -o user= -p "$pid" 2>/dev/null || :)" "$uuid" "$pid" "$rest"
done
