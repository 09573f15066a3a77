# shellcheck shell=sh
# Gives a job its own copy of an environment or a data set. It is sent with each request that needs it.

# link_tree FROM TO: a copy whose files are hard links, where the file system has those.
link_tree() { cp -RPlp "$1" "$2" 2>/dev/null || { remove "$2"; copy_tree "$1" "$2"; }; }

# find_paths OLD FOLDER...: lists the text files and links that contain the path OLD, for `relocate`.
find_paths() {
    old=$1
    shift
    { LC_ALL=C find "$@" -type f ! -name '*.pyc' -exec grep -lIF -- "$old" {} + || :; } |
        while IFS= read -r file; do
            # BusyBox's grep does not skip binary files.
            # shellcheck disable=SC2094
            if [ -f "$file" ] && LC_ALL=C tr -d '\000' <"$file" | cmp -s - "$file"; then printf '%s\n' "$file"; fi
        done >files-to-relocate
    {
        find "$@" -type l ! -name __pycache__ -lname "*$old*" 2>/dev/null ||
            find "$@" -type l ! -name __pycache__
    } >links-to-relocate
}

# relocate ORIGINAL OLD NEW: replaces OLD by NEW in this folder, which is a copy of ORIGINAL.
# `sed -i` makes a new file, so the original's hard link keeps its text. BSD's needs a suffix.
relocate() {
    # shellcheck disable=SC2016
    while IFS= read -r file; do [ ! -f "$file" ] || printf '%s\0' "$file"; done <"$1/files-to-relocate" |
        LC_ALL=C xargs -0 sh -c '[ $# != 0 ] || exit 0; sed -i.relocated "$0" "$@" || exit
            for file do shift; set -- "$@" "$file.relocated"; done; rm -f "$@"' "s|$2|$3|g"
    while IFS= read -r file; do
        target=$(readlink "$file") || continue
        case $target in *"$2"*) ln -sfn "${target%%"$2"*}$3${target#*"$2"}" "$file" ;; esac
    done <"$1/links-to-relocate"
}

# protect PATH: makes shared data read-only. Readers write to lock files, and create missing ones.
protect() {
    find "$1" -type f \( -name lock.mdb -o -name '*.lock' -size 0 \) -exec rm -f {} +
    find "$1" -type f -exec chmod a-w {} +
}

# seal PATH...: from now on, a file there that is newer than `sealed` has been written in place.
seal() {
    touch sealed
    find "$@" -type f -newer sealed -exec touch {} +
    touch sealed
}
