#!/bin/sh
set -eu
has() { command -v "$1" >/dev/null; }

if ! sshd=$(PATH=$PATH:/usr/sbin:/sbin && command -v sshd); then
    if has apt-get; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends openssh-server
    elif has apk; then
        apk add --quiet openssh-server
    elif manager=$(command -v dnf || command -v microdnf || command -v yum); then
        "$manager" install -y openssh-server
    else
        echo 'the image has no sshd, nor apt-get, apk or dnf; install OpenSSH in it' >&2
        exit 1
    fi
    rm -f /etc/ssh/ssh_host_*
    sshd=/usr/sbin/sshd
fi
test -x "$sshd"
