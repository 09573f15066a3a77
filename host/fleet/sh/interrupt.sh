# shellcheck shell=sh disable=SC2086
# Learning how a program ends after a stop signal. A shell that wraps it would die of the signal at
# once, and take the program's status along. So such shells are suspended instead, which leaves
# the program a zombie with its status in /proc. These run in the member's folder.

# examine PID: sets state, parent, caught (a bit for each signal) and outcome (as `wait` gives it).
examine() {
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return
    set -- ${stat##*) }
    state=$1 parent=$2 caught=${32} outcome=${50:-9}
}

is_in() { case " $2 " in *" $1 "*) ;; *) return 1 ;; esac; }

# Whether the process, and each of $all above it, is a shell with no trap for TERM.
is_wrapper() {
    while is_in "$1" "$all"; do
        examine "$1" && [ $((caught >> 14 & 1)) = 0 ] || return
        program=$(readlink "/proc/$1/exe") || return
        is_in "${program##*/}" 'sh ash bash dash ksh zsh busybox' || return
        set -- "$parent"
    done
}

# interrupt MARK SIGNAL CONTAINED: notes that nothing had failed before the signal. If a wrapped
# program handles that signal, it suspends the wrappers and signals all the rest.
interrupt() {
    [ ! -e interrupted ] && ! grep -qs '^[1-9]' [0-9]*/status || return 0
    true >interrupted
    [ "$3" = false ] || return 0
    all=$(descendants "$1" "$PWD" | tr '\n' ' ') shells='' others='' programs='' handled=0
    case $2 in INT) bit=1 ;; QUIT) bit=2 ;; *) bit=14 ;; esac
    for pid in $all; do
        if is_wrapper "$pid"; then shells="$shells $pid"; else others="$others $pid"; fi
    done
    for pid in $others; do
        if examine "$pid" && is_in "$parent" "$shells"; then
            programs="$programs $pid" handled=$((handled | caught >> bit & 1))
        fi
    done
    [ "$handled" = 1 ] && echo "$shells /$programs" >interrupted || return 0
    kill -s STOP $shells || :
    kill -s "$2" $others || :
    kill -s CONT $others || :
}

# release MARK SIGNAL: says "wait" while more than the suspended wrappers is left. Then it records
# their programs' exit codes, and lets them have the signal.
release() {
    [ -s interrupted ] && [ ! -e codes ] || return 0
    IFS=/ read -r shells programs <interrupted
    all=$(descendants "$1" "$PWD") codes=''
    for pid in $all; do
        is_in "$pid" "$shells" || { echo wait; return; }
    done
    for pid in $programs; do
        examine "$pid" && [ "$state" = Z ] || outcome=9
        codes="$codes $((outcome & 127 ? 128 + (outcome & 127) : outcome >> 8))"
    done
    replace_file codes "$codes"
    kill -s "$2" $all || :
    kill -s CONT $all || :
}
