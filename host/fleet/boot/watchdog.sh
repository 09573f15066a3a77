# shellcheck shell=sh disable=SC2154
# Stops a rented machine that has no work and no host. At its expiry the machine is destroyed,
# unless it has results that the host has not downloaded: then it stops, and keeps its disk.
# The cloud's adapter defines stop_machine, destroy_machine and login_home, and may keep variables
# for them, so ours begin with wd_. The host sets wd_expiry and wd_tick, in seconds, and
# wd_unattended and wd_grace, in ticks. It creates nothing: as root it would lock the user out.
set +efu

# Whether a supervisor is alive and its command has yet to end.
wd_works() {
    read -r wd_boot </proc/sys/kernel/random/boot_id
    for wd_file in "$wd_dir"/work/*/members/*/*/pid "$wd_dir"/work/*/mirrors/*/setup/*/*/pid \
        "$wd_dir"/cache/*/*/*/pid; do
        [ ! -e "${wd_file%/*/*}/waits" ] || continue
        read -r wd_pid wd_start wd_born _ <"$wd_file" || continue
        read -r wd_stat <"/proc/$wd_pid/stat" || continue
        read -r wd_code _ wd_group <"${wd_file%/*}/status" || wd_code=-
        # shellcheck disable=SC2086
        set -- ${wd_stat##*) }
        [ "$1" != Z ] && [ "${20} $wd_boot -" = "$wd_start $wd_born $wd_code" ] && return
    done
    return 1
}

# With the traffic counters, which a stop resets. It is written in place, in the block that the
# host took for it, since the disk may be full.
wd_note() { { printf '%-20s\n' "$1"; head -c 4000 /proc/net/dev; } 1<>"$wd_dir/stopped-at"; }

wd_idle=0 wd_stops=0 wd_seen=boot
while :; do
    wd_dir=$(login_home)/.schedhost
    read -r wd_new wd_count <"$wd_dir/lease"
    if [ "$wd_new" -gt 0 ]; then wd_expiry=$wd_new; fi
    # Its time of change counts too, for a disk too full to take its text.
    wd_lease=$wd_count/$(date -r "$wd_dir/lease" +%s)
    if [ "$wd_seen" != boot ] && [ "$wd_seen" != "$wd_lease" ]; then
        wd_idle=0 wd_grace=0
    elif wd_works; then
        wd_idle=0
    fi
    wd_seen=$wd_lease
    set -- "$wd_dir"/work/*/members/*
    if [ "$wd_expiry" -gt "$(date +%s)" ]; then
        wd_stops=0
    elif [ "$wd_grace" -gt 0 ]; then
        wd_idle=0
    elif [ -d "$1" ]; then
        # A job may answer the shutdown with the exit code 0, which must not pass for a success.
        while wd_works && kill -9 "-$wd_pid"; do [ "${wd_group:-0}" -le 1 ] || kill -9 "-$wd_group"; done
        wd_idle=$wd_unattended wd_stops=$((wd_stops + 1))
    elif (destroy_machine); then
        # A machine that cannot be destroyed stops, below.
        wd_idle=0 wd_grace=$wd_unattended
    fi
    if [ "$wd_idle" -ge "$wd_unattended" ]; then
        wd_note "$(date +%s)"
        if (stop_machine); then wd_idle=0 wd_stops=0; else wd_note -; fi
        # A machine that cannot stop would bill without end. Its destruction is tried only seldom,
        # so that a stop comes first when an outage of the provider ends.
        [ "$wd_stops" -lt "$wd_unattended" ] || { (destroy_machine); wd_stops=0; }
    fi
    sleep "$wd_tick" || sleep 1
    wd_idle=$((wd_idle + 1)) wd_grace=$((wd_grace - 1))
done 2>/dev/null
