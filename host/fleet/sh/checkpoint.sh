# shellcheck shell=sh disable=SC2154
# Looking at a checkpoint, and putting one in place. Sent with each request that needs it.

# Each entry is its mode in hex, its size, its inode and time of birth, a `|`, and its time of
# modification. Its name follows, between `/` and `//`.
if stat -c %s / >/dev/null 2>&1; then
    option=-c identity='%f %s %i %w' modified='%Y %y' name=%n
else
    option=-f identity='%Xp %z %i %FB' modified=%Fm name=%N
fi

# facts: prints five fields about the checkpoint at $path, each ended by a NUL. They are its real
# path, its files that are open for writing, the time, when the processes of $member ended, and the
# free space.
facts() {
    real=$(readlink -f "$path") || real=$path
    printf '%s\0' "$real"
    # shellcheck disable=SC2012
    LC_ALL=C QUOTING_STYLE=literal ls -l /proc/[0-9]*/fd 2>/dev/null |
        LC_ALL=C sed -n '/ (deleted)$/d; s|^l.w[^>]* -> \(.*\)|>\1/|p' |
        LC_ALL=C grep -F ">$real/" | head -n 1000
    printf '\0%s\0' "$(date +%s.%N)"
    stat "$option" "$modified" "$member"/[0-9]*/status 2>/dev/null || :
    printf '\0'
    df -Pk "$real" "$member" 2>/dev/null || :
    printf '\0'
}

# list PATH: prints the entries of a folder or a file.
list() {
    if [ -d "$1" ]; then
        (cd "$1" && find . -exec stat "$option" "$identity|$modified/$name//" {} +)
    elif [ -e "$1" ]; then
        stat -L "$option" "$identity|$modified/.//" "$1"
    fi
}

# put PATH: moves it here from $staged by one rename, unless that has been done.
put() {
    [ -e "$staged/$1" ] || [ -h "$staged/$1" ] || return 0
    if [ -d "$1" ] || [ -d "$staged/$1" ]; then
        # Without -T it would land within a folder, or a link to one.
        mv -fT "$staged/$1" "$1" 2>/dev/null || { remove "$1"; mv "$staged/$1" "$1"; }
    else
        mv -f "$staged/$1" "$1"
    fi
}
