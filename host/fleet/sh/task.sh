# shellcheck shell=sh
# task INDEX COMMAND...: runs one process of a job on a node of an external scheduler, and leaves its
# logs and how it ended on the disk that the node shares with the machine. A scheduler that starts
# the job again runs this again. The host puts a line before this script that sets
# `metrics_file_variable` to the name of the variable for the path of the process's metrics file.
outside=${0%/*} index=$1
member=${outside%/*}
folder=$member/$index
shift
cd "$folder" || exit
rm -f "done"
if { read -r failed _ <"$outside/failed"; } 2>/dev/null && [ "$failed" = "$index" ]; then
    rm -f "$outside/failed"
fi

# Logs pass through pipes, because `echo >/dev/stderr` would truncate a file.
record() {
    trap '' HUP INT QUIT TERM USR1 USR2
    exec cat <"$1.$$" >>"$1" 2>/dev/null
}
rm -f "stdout.$$" "stderr.$$"
mkfifo "stdout.$$" "stderr.$$" || exit
record stdout &
out=$!
record stderr &
err=$!

is_cut_short=''
trap 'is_cut_short=1' TERM
trap : HUP INT QUIT USR1 USR2
export "${metrics_file_variable:?}=$folder/exchange/throughput"
SCHEDHOST_EXCHANGE=$folder/exchange sh "$member/enter" "$@" >"stdout.$$" 2>"stderr.$$"
code=$?

# How a process ends after the scheduler has told it to says nothing of its work. Its TERM may come
# just before ours.
if [ -n "$is_cut_short" ] || [ "$code" = 143 ]; then
    rm -f "done" # A scheduler may run several copies of one process.
elif [ "$code" = 0 ]; then
    true >"done"
else
    (set -C; echo "$index $code" >"$outside/failed") 2>/dev/null
fi

# A descendant may keep the pipes open for good.
(sleep 5; kill -s KILL "$out" "$err") >/dev/null 2>&1 &
timer=$!
wait "$out" "$err"
kill "$timer" 2>/dev/null
rm -f "stdout.$$" "stderr.$$"
exit "$code"
