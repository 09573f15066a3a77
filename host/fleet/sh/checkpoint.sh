# shellcheck shell=sh disable=SC2154
# Looking at a checkpoint, and putting one in place. Sent with each request that needs it.

# Each entry is its mode in hex, size and stamp, then its name between `/` and `//`.
if stat -c %s / >/dev/null 2>&1; then
    option=-c entry='%f %s %i %y %z' name=%n
else
    option=-f entry='%Xp %z %i %Fm %Fc' name=%N
fi

# survey PATH: a file in it that is open for writing, if any; a NUL; its entries.
survey() {
    [ -e "$1" ] || { printf '\0'; return; }
    real=$(readlink -f "$1")
    # shellcheck disable=SC2012
    LC_ALL=C QUOTING_STYLE=literal ls -l /proc/[0-9]*/fd 2>/dev/null |
        LC_ALL=C sed -n '/ (deleted)$/d; s|^l.w[^>]* -> \(.*\)|>\1/|p' |
        LC_ALL=C grep -F ">$real/" | head -n 1
    printf '\0'
    if [ -d "$1" ]; then
        cd "$1" || exit
        find . -exec stat "$option" "$entry/$name//" {} +
    else
        stat -L "$option" "$entry/.//" "$1"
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
