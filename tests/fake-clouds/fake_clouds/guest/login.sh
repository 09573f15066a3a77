#!/bin/sh
# Runs every SSH session of the instance in the folder $1.
# shellcheck source=/dev/null
. "$1/environment"
: >"$1/visited"
cd || exit
[ ! -e "$1/greeting" ] || cat "$1/greeting" >&2
if [ -e "$1/auto_tmux" ] && [ ! -e .no_auto_tmux ]; then
    echo "open terminal failed: not a terminal" >&2
    exit 1
fi
[ -n "$SSH_ORIGINAL_COMMAND" ] || exec "$SHELL"
exec "$SHELL" -c "$SSH_ORIGINAL_COMMAND"
