# shellcheck shell=sh disable=SC2154
# The steps of preparing and cleaning up a member's folder. Loaded after library.sh.

# This reads the shell's start time from /proc, which `is_alive` needs beside its pid.
set -- -
# shellcheck disable=SC2086
[ ! -r /proc/$$/stat ] || { read -r stat </proc/$$/stat; set -- ${stat##*) }; shift 19; }
identity="$$ $1 $boot"

is_locked() { { read -r pid start start_boot <"$1"; } 2>/dev/null && is_alive "$pid" "$start" "$start_boot"; }

# hold_lock LOCK: holds that file until the request ends. It first waits for a request that outlived
# its connection, or its host, and is still at work.
hold_lock() {
    busy=$1
    while is_locked "$busy"; do sleep 0.1 2>/dev/null || sleep 1; done
    trap 'true >"$busy"' EXIT
    write_in_place "$busy" "$identity
"
}

# has_snapshot MIRROR ID: whether it has that snapshot. It also refreshes the `used` timestamp.
has_snapshot() {
    held=''
    { read -r held <"$1/id"; } 2>/dev/null || :
    [ "$held" = "$2" ] && { true >"$1/used" || :; }
}

# make_room TREE PATH: enters the folder for TREE/PATH, and frees the name $rest there. It removes
# nothing that lies outside TREE.
make_room() {
    cd -P "$1" || exit
    top=$PWD rest=$2
    while [ "${rest#*/}" != "$rest" ]; do
        part=./${rest%%/*} rest=${rest#*/}
        case $(cd -P "$part" 2>/dev/null && pwd)/ in
            "$top"/*) ;;
            *) rm -f "$part"; mkdir "$part" ;;
        esac
        cd -P "$part" || exit
    done
    remove "./$rest"
}

# link TREE PATH TARGET: makes TREE/PATH a link.
link() {
    make_room "$1" "$2"
    ln -s "$3" "./$rest"
}

# existing_path PATH: the path made absolute, from the home folder.
existing_path() {
    # shellcheck disable=SC2088
    case $1 in /*) ;; '~/'*) set -- "$HOME/${1#'~/'}" ;; *) set -- "$HOME/$1" ;; esac
    [ -e "$1" ] || fail "$1 does not exist"
    printf %s "$1"
}

# copy_tree FROM TO: some file systems refuse to set times and modes, and only `make` would miss them.
copy_tree() {
    LC_ALL=C cp -RPp "$1" "$2" 2>/dev/null ||
        { if [ "${1%/.}" = "$1" ]; then remove "$2"; fi && cp -RPf "$1" "$2"; }
}

# claim_member MEMBER: empties the member's folder of an unfinished copy. If the caller has finished
# one, which it records by writing `ready`, this prints "ready" and ends the request. For a new folder
# it sets $begun to the latest pid and the time, from which `has_no_descendants` starts its search.
claim_member() {
    hold_lock "${1%/*}/.${1##*/}"
    [ ! -e "$1/ready" ] || { echo ready; exit 0; }
    begun=''
    # shellcheck disable=SC2034
    if [ -d "$1" ]; then remove "$1/project" "$1/env" "$1/data"; elif read_pid_and_uptime; then begun="$latest $now $boot"; fi
}

# list_files FOLDER FORMAT: a record for each file beneath it, which changes when the file does.
list_files() { LC_ALL=C TZ=UTC0 find "$1" -exec stat "$stat_option" "$2" {} +; }

# make_spare_copy MIRROR ID: copies the project ahead of time, for the next member to take by a rename.
make_spare_copy() {
    cd "$1" || exit
    ! is_locked busy || return 0
    hold_lock "$PWD/busy"
    has_snapshot . "$2" && [ ! -d "spare-$2" ] || return 0
    remove spare*
    { nice cp -RPp template/project spare && mv spare "spare-$2"; } || remove spare
}

# current_try FOLDER: the number of its latest try, or of the next if a crash left that one's claim empty.
current_try() {
    try=1
    while [ -d "$1/$((try + 1))" ]; do try=$((try + 1)); done
    [ -s "$1/$try/pid" ] || [ ! -e "$1/$try/pid" ] || try=$((try + 1))
    echo "$try"
}

# drop_versions KEPT WORKDIR: removes the other versions of an upload or a build that no member uses.
drop_versions() {
    for old in "${1%-*}"-*; do
        if [ -e "$old" ] && [ "$old" != "$1" ] && ! grep -qsxF "$old" "$2"/work/*/members/*/uses; then
            rm -f "$old/parts" "$old/done"
            remove "$old"
        fi
    done
}

# retire ROOT KEEP FOLDER:MEMBER...: moves their folders among the ended ones, and keeps only the
# newest. A folder that has passed to a later member has that one's name in `owner`, and stays.
retire() {
    cd "$1/members" 2>/dev/null || exit 0
    [ -d ../ended ] || mkdir -p ../ended
    keep=$2 folders='' leftovers='' copies=''
    shift 2
    export LC_ALL=C
    for pair do
        folder=${pair%:*} member=${pair#*:}
        owner=$folder
        [ ! -e "$folder/owner" ] || read -r owner <"$folder/owner" || :
        { [ -d "$folder" ] && [ "$owner" = "$member" ]; } || continue
        if [ "$folder" = "$member" ]; then folders="$folders $folder"; else mv "$folder" "../ended/$member"; fi
        leftovers="$leftovers ../members/.$folder $member/*/exchange/*.safetensors"
        copies="$copies $member"
    done
    # shellcheck disable=SC2086
    [ -z "$folders" ] || mv $folders ../ended
    cd ../ended || exit
    for member in $copies; do
        [ ! -e "$member/env" ] || remove "$member/env"
        [ ! -e "$member/data" ] || [ -e "$member/keep" ] || remove "$member/data"
    done
    # shellcheck disable=SC2086
    [ -z "$leftovers" ] || rm -f $leftovers
    # shellcheck disable=SC2012,SC2046
    set -- $(ls -t)
    [ $# -gt "$keep" ] || return 0
    shift "$keep"
    for member do
        shift
        [ -e "$member/keep" ] || set -- "$@" "$member"
    done
    [ $# = 0 ] || remove "$@"
}
