# shellcheck shell=sh
# Uploads and starts the agent. The host sends this to `sh`, and then calls these functions one at a
# time. Each line for the host begins with $token, since a login may print anything.
unset CDPATH
exec 2>&1
cd || cd / || exit

say() { printf '\n%s %s\n' "${token:?}" "$*"; }

fail() {
    say failed "$1" "$(printf %s "$2" | tr '\n' ' ')"
    exit 1
}

# expand PATH: sets $path to the absolute form of a user's path.
expand() {
    # shellcheck disable=SC2088
    case $1 in
        /*) path=$1 ;;
        '~' | '~/'*) path=$PWD${1#'~'} ;;
        *) path=$PWD/$1 ;;
    esac
}

# serve AGENT: hands the connection over, if the agent runs. Otherwise it sets $problem.
serve() {
    problem=$("$1" --agent check 2>&1 </dev/null) || return
    case $problem in schedhost-agent*) ;; *) return 1 ;; esac
    say started
    exec "$1" --agent serve
}

start_custom() {
    expand "$1"
    serve "$path" || fail run "$problem"
}

# start_embedded WORKDIR HASH SIZE
start_embedded() {
    expand "$1"
    agents=$path/agents-$(id -u)
    agent=$agents/$2/schedhost-agent
    problem=$(mkdir -p "$path" 2>&1 && umask 077 && mkdir -p "$agents" 2>&1) || fail write "$problem"
    # The workdir may be shared. Some network disks show no file as ours, not even a new one.
    # shellcheck disable=SC3067
    if [ ! -O "$agents" ]; then
        problem=$(mkdir "$agents/.$$" 2>&1) || fail owner "$agents"
        [ ! -O "$agents/.$$" ] || { rmdir "$agents/.$$"; fail owner "$agents"; }
        rmdir "$agents/.$$"
    fi
    if [ -f "$agent" ] && [ $(($(wc -c <"$agent"))) = "$3" ]; then
        touch "$agents/$2/used" 2>/dev/null
        # Status 126 means that nothing may run there, and another upload would not change that.
        serve "$agent" || [ $? != 126 ] || fail run "$problem"
    fi

    # Machines that share the folder may upload at once, so each has a draft of its own.
    draft=$agents/$2/draft-$(uname -n)-$$
    problem=$(mkdir -p "$agents/$2" 2>&1 && touch "$agents/$2/used" 2>&1) || fail write "$problem"
    say upload
    problem=$({ head -c "$3" >"$draft"; } 2>&1) && [ $(($(wc -c <"$draft"))) = "$3" ] &&
        problem=$(chmod 755 "$draft" 2>&1 && mv -f "$draft" "$agent" 2>&1) && is_uploaded=1
    [ -n "${is_uploaded-}" ] || { rm -f "$draft"; fail write "$problem"; }
    serve "$agent" || fail run "$problem"
}
