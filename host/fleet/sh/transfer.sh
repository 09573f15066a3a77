# shellcheck shell=sh
# Loaded after library.sh: moving bytes into and out of files.

# pour FILE SIZE [conv=notrunc]: writes the payload to FILE, and fails if less came.
# excerpt FILE OFFSET SIZE: prints a part of FILE.
# GNU's dd does each in one program, and in far larger blocks than head.
case $(LC_ALL=C dd if=/dev/zero of=/dev/null bs=1k count=2 iflag=count_bytes,fullblock,skip_bytes 2>&1) in
*'
2 bytes'*)
    pour() {
        counts=$(LC_ALL=C dd of="$1" bs=256k count="$2" iflag=count_bytes,fullblock ${3:+"$3"} 2>&1) ||
            { printf '%s\n' "${counts%%[0-9]*+[0-9]* records in*}" >&2; return 1; }
        case $counts in *"
$2 byte"*) ;; *) return 1 ;; esac
    }
    excerpt() {
        LC_ALL=C dd if="$1" bs=256k skip="$2" count="$3" iflag=count_bytes,skip_bytes 2>/dev/null || :
    }
    ;;
*)
    pour() { head -c "$2" >"$1" && [ "$(sizes "$1")" = "$2" ]; }
    excerpt() { tail -c +$(($2 + 1)) "$1" | head -c "$3"; }
    ;;
esac

# save FILE SIZE: replaces FILE with the payload, whole or not at all.
save() {
    pour "$1.$$" "$2" || { rm -f "$1.$$"; fail "cannot write $1"; }
    mv -f "$1.$$" "$1"
}

# post EXCHANGE ORDER [NAME SIZE]: gives a worker an order, after the payload as the file NAME.
post() {
    exchange=$1 stage=$1/.$$
    [ -d "$stage" ] || mkdir "$stage"
    jot "$stage/order.json" "$2"
    if [ $# = 2 ]; then
        set --
    else
        # A large file takes the blocks of the one before last, which is quicker than new ones.
        reuse=''
        if [ "$4" -ge 8388608 ] && [ -f "$exchange/$3" ]; then
            if [ -f "$exchange/spare.safetensors" ] && [ "$(sizes "$exchange/spare.safetensors")" = "$4" ]; then
                mv -f "$exchange/spare.safetensors" "$stage/$3" && reuse=conv=notrunc
            fi
            ln -f "$exchange/$3" "$stage/spare.safetensors" 2>/dev/null || :
        fi
        pour "$stage/$3" "$4" $reuse || { remove "$stage"; fail "cannot write $exchange/$3"; }
        set -- "$stage/$3"
        [ ! -f "$stage/spare.safetensors" ] || set -- "$@" "$stage/spare.safetensors"
    fi
    LC_ALL=C mv -f "$@" "$stage/order.json" "$exchange"
    [ ! -p "$exchange/wake" ] || echo 2>/dev/null 1<>"$exchange/wake" || :
}
