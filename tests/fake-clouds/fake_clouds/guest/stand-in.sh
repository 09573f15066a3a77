#!/bin/sh
# Linked into an instance's bin folder under each name below, so that a script which means to
# switch off its machine reaches the fake, which watches for the `power` file.
instance=${0%/*}/..

power() {
    echo "$1" >"$instance/power.new" && mv "$instance/power.new" "$instance/power"
}

case ${0##*/} in
poweroff | halt) power off ;;
reboot) power reboot ;;
shutdown)
    case " $* " in
    *" -c "*) ;;
    *" -r "*) power reboot ;;
    *) power off ;;
    esac
    ;;
systemctl)
    case " $* " in
    *" poweroff "* | *" halt "*) power off ;;
    *" reboot "*) power reboot ;;
    esac
    ;;
sudo)
    while :; do
        case $1 in
        -u | -g) shift 2 ;;
        -*) shift ;;
        *) exec env "$@" ;;
        esac
    done
    ;;
getent)
    [ "$1" = passwd ] || { command -p getent "$@"; exit; }
    entries=$(command -p getent "$@") || exit
    home=$(cd "$instance/home" && pwd)
    printf '%s\n' "$entries" | home=$home awk -F: -v OFS=: '{ $6 = ENVIRON["home"]; print }'
    ;;
esac
