# shellcheck shell=sh disable=SC2154
# Renews the lease that watchdog.sh reads, for $remaining seconds by this machine's own clock, and
# prints four parts: the time; the last reading; the watchdog's note; the present counters.
# All three files are written in place and at a fixed length, since the disk may be full.
mkdir -p .schedhost
cd .schedhost || exit
now=$(date +%s)
printf '%-40s\n' "$((now + remaining)) $nonce" 1<>lease || touch lease

# Counters start afresh with the kernel, or with the container, whose first process is then new.
stat=$(cat /proc/1/stat || :)
# shellcheck disable=SC2086
set -- ${stat##*) }
echo "$now $boot/${20-}"
for file in traffic stopped-at /proc/net/dev; do
    printf '\0'
    cat "$file" || :
done
