# shellcheck shell=sh
# Loaded after library.sh: moving bytes into and out of files.

# write_payload FILE SIZE [conv=notrunc]: writes the payload to FILE, and fails if less came.
# read_range FILE OFFSET SIZE: prints a part of FILE.
# GNU's dd does each in one program, and in far larger blocks than head.
case $(LC_ALL=C dd if=/dev/zero of=/dev/null bs=1k count=2 iflag=count_bytes,fullblock,skip_bytes 2>&1) in
*'
2 bytes'*)
    write_payload() {
        counts=$(LC_ALL=C dd of="$1" bs=256k count="$2" iflag=count_bytes,fullblock ${3:+"$3"} 2>&1) ||
            { printf '%s\n' "${counts%%[0-9]*+[0-9]* records in*}" >&2; return 1; }
        case $counts in *"
$2 byte"*) ;; *) return 1 ;; esac
    }
    read_range() {
        LC_ALL=C dd if="$1" bs=256k skip="$2" count="$3" iflag=count_bytes,skip_bytes 2>/dev/null || :
    }
    ;;
*)
    write_payload() { head -c "$2" >"$1" && [ "$(sizes "$1")" = "$2" ]; }
    read_range() { tail -c +$(($2 + 1)) "$1" | head -c "$3"; }
    ;;
esac

# save FILE SIZE: replaces FILE with the payload, whole or not at all.
save() {
    write_payload "$1.$$" "$2" || { rm -f "$1.$$"; fail "cannot write $1"; }
    mv -f "$1.$$" "$1"
}

# overwrite FILE SIZE: writes the payload over FILE, which is far quicker than taking new blocks.
overwrite() { write_payload "$1" "$2" conv=notrunc || fail "cannot write $1"; }

# append_command EXCHANGE COMMAND: gives a worker a command. The first newline ends one that a full disk tore.
append_command() {
    printf '\n%s\n' "$2" 2>/dev/null >>"$1/orders" || fail "cannot write $1/orders (is the disk full?)"
    [ ! -p "$1/wake" ] || echo 2>/dev/null 1<>"$1/wake" || :
}
