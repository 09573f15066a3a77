# shellcheck shell=sh disable=SC2154
# The steps of preparing and cleaning up a member's folder. Loaded after library.sh.

# occupy FOLDER: has the folder until the request ends. It first waits for a request that outlived
# its connection, or its host, and is still at work there.
occupy() {
    busy=$1/busy
    while { read -r pid start born <"$busy"; } 2>/dev/null && is_alive "$pid" "$start" "$born"; do
        sleep 1
    done
    set -- -
    # shellcheck disable=SC2086
    [ ! -r /proc/$$/stat ] || { read -r stat </proc/$$/stat; set -- ${stat##*) }; shift 19; }
    trap 'rm -f "$busy"' EXIT
    write "$busy" "$$ $1 $boot
"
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

# existing PATH: the path made absolute, from the home folder.
existing() {
    # shellcheck disable=SC2088
    case $1 in /*) ;; '~/'*) set -- "$HOME/${1#'~/'}" ;; *) set -- "$HOME/$1" ;; esac
    [ -e "$1" ] || fail "$1 does not exist"
    printf %s "$1"
}

# copy_project TREE: copies it here, whole or not at all, unless that has been done.
copy_project() {
    [ ! -d project ] || return 0
    remove copy.$$
    mkdir copy.$$
    # Some file systems refuse to set times and modes, and only `make` would miss them.
    cp -RPp "$1" copy.$$ 2>/dev/null || { remove copy.$$/project && cp -RP "$1" copy.$$; } ||
        { remove copy.$$; exit 1; }
    mv copy.$$/project . 2>/dev/null || [ -d project ]
    remove copy.$$
}

# current_try FOLDER: nothing if it is done; else the number of its latest try, or of the next if a
# crash left that one's claim empty.
current_try() {
    mkdir -p "$1"
    touch "$1/used"
    [ ! -e "$1/done" ] || return 0
    try=1
    while [ -d "$1/$((try + 1))" ]; do try=$((try + 1)); done
    [ -s "$1/$try/pid" ] || [ ! -e "$1/$try/pid" ] || try=$((try + 1))
    echo "$try"
}

# unfinished_setups MIRROR: the tries, from there, of each set-up that has not succeeded.
unfinished_setups() {
    cd "$1" || exit
    for pid in setup/*/*/pid; do
        [ ! -e "$pid" ] || [ -e "${pid%/*/*}/done" ] || echo "${pid%/*}"
    done
}

# drop_versions KEPT ROOT: removes the other versions of an upload that no member of ROOT uses.
drop_versions() {
    for old in "${1%-*}"-*; do
        if [ -e "$old" ] && [ "$old" != "$1" ] && ! grep -qsxF "$old" "$2"/members/*/uses; then
            rm -f "$old/parts"
            remove "$old"
        fi
    done
}

# retire ROOT MEMBER KEEP: moves its folder among the ended ones, and keeps only the newest.
retire() {
    cd "$1/members" || exit
    [ ! -d "$2" ] || { rm -f "$2"/*/exchange/*.safetensors; mv "$2" ../ended; }
    cd ../ended || exit
    # shellcheck disable=SC2012,SC2046
    set -- $(ls -t | tail -n "+$(($3 + 1))")
    [ $# = 0 ] || remove "$@"
}
