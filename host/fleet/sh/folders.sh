# shellcheck shell=sh disable=SC2154
# The steps of preparing and cleaning up a member's folder. Loaded after library.sh.

# This shell, as `is_alive` knows it.
set -- -
# shellcheck disable=SC2086
[ ! -r /proc/$$/stat ] || { read -r stat </proc/$$/stat; set -- ${stat##*) }; shift 19; }
identity="$$ $1 $boot"

is_occupied() { { read -r pid start born <"$1"; } 2>/dev/null && is_alive "$pid" "$start" "$born"; }

# occupy LOCK: holds that file until the request ends. It first waits for a request that outlived
# its connection, or its host, and is still at work.
occupy() {
    busy=$1
    while is_occupied "$busy"; do sleep 0.1 2>/dev/null || sleep 1; done
    trap 'true >"$busy"' EXIT
    jot "$busy" "$identity
"
}

# holds MIRROR ID: whether it has that snapshot. It counts as a use.
holds() {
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

# existing PATH: the path made absolute, from the home folder.
existing() {
    # shellcheck disable=SC2088
    case $1 in /*) ;; '~/'*) set -- "$HOME/${1#'~/'}" ;; *) set -- "$HOME/$1" ;; esac
    [ -e "$1" ] || fail "$1 does not exist"
    printf %s "$1"
}

# furnish MEMBER MIRROR ID: makes the member's folder a copy of the mirror's template, and enters it.
# It ends the request if that has been done, which the caller records by writing `ready`.
furnish() {
    occupy "${1%/*}/.${1##*/}"
    [ ! -e "$1/ready" ] || exit 0
    begun=''
    if [ -d "$1" ]; then remove "$1/project"; elif moment; then begun="$latest $now $boot"; fi
    # Some file systems refuse to set times and modes, and only `make` would miss them.
    { [ -d "$2/spare-$3" ] && mkdir -p "$1" && mv "$2/spare-$3" "$1/project"; } 2>/dev/null ||
        LC_ALL=C cp -RPp "$2/template/." "$1" 2>/dev/null ||
        { remove "$1/project" && cp -RP "$2/template/." "$1"; } ||
        { remove "$1/project"; exit 1; }
    cd "$1" || exit
    [ -z "$begun" ] || jot begun "$begun
"
}

# restock MIRROR ID: copies the project ahead of time, for the next member to take by a rename.
restock() {
    cd "$1" || exit
    ! is_occupied busy || return 0
    occupy "$PWD/busy"
    holds . "$2" && [ ! -d "spare-$2" ] || return 0
    remove spare*
    { nice cp -RPp template/project spare && mv spare "spare-$2"; } || remove spare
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

# retire ROOT KEEP MEMBER...: moves their folders among the ended ones, and keeps only the newest.
retire() {
    cd "$1/members" || exit
    keep=$2 folders='' litter=''
    shift 2
    for member do
        [ ! -d "$member" ] || folders="$folders $member"
        litter="$litter .$member $member/*/exchange/*.safetensors"
    done
    export LC_ALL=C
    # shellcheck disable=SC2086
    { rm -f $litter; [ -z "$folders" ] || mv $folders ../ended; }
    cd ../ended || exit
    # shellcheck disable=SC2012,SC2046
    set -- $(ls -t)
    [ $# -le "$keep" ] || { shift "$keep"; remove "$@"; }
}
