#!/bin/sh
# Follows install-sshd.sh. It keeps out of the home folder, which may be a volume of the user's.
mkdir -p /var/lib/schedhost /run/sshd
cd /var/lib/schedhost || exit
printf '%s\n' "$SCHEDHOST_PUBLIC_KEY" >authorized_keys

# sshd would drop the container's variables, and with them the PATH to the image's Python.
(
    unset HOME OLDPWD PWD SCHEDHOST_PUBLIC_KEY SHLVL TERM
    export -p
) >session
cat >>session <<'END'
[ -z "${SSH_ORIGINAL_COMMAND-}" ] || exec "$SHELL" -c "$SSH_ORIGINAL_COMMAND"
exec "$SHELL"
END

cat >sshd_config <<'END'
AuthorizedKeysFile /var/lib/schedhost/authorized_keys
AuthenticationMethods publickey
ForceCommand exec sh /var/lib/schedhost/session
HostKey /var/lib/schedhost/host_key
PermitRootLogin yes
END

# Without PAM, sshd turns even a key away from a locked account.
if grep -qs '^root:!' /etc/shadow; then sed -i 's/^root:![^:]*/root:*/' /etc/shadow; fi
[ -f host_key.pub ] || ssh-keygen -q -t ed25519 -N '' -C '' -f host_key
exec "${sshd:?}" -D -e -f /var/lib/schedhost/sshd_config
