# shellcheck shell=sh disable=SC2154
# Prepares logins, given $public_key. Comments and indentation are not sent.
(
    umask 077
    cd ~ || exit
    # SSH sessions do not get the container's variables, so the host loads them from this file.
    # vast.ai's images keep their Python here, and activate it only from their own entry point.
    [ ! -d /venv/main/bin ] || PATH=/venv/main/bin:$PATH
    awk -v q="'" 'BEGIN {
        for (name in ENVIRON) {
            if (name !~ /^[A-Za-z_][A-Za-z0-9_]*$/) continue
            # The secrets of the instance are left out, as is what describes one session.
            if (name ~ /^((CONTAINER|VAST)_API_KEY|(JUPYTER|OPEN_BUTTON)_TOKEN|WEB_PASSWORD)$/) continue
            if (name ~ /^(HOME|(OLD)?PWD|SHLVL|SHELL|TERM|USER|LOGNAME|_|(BASH_)?ENV|SSH_.*)$/) continue
            value = ENVIRON[name]
            gsub(q, q "\"" q "\"" q, value)
            print "export " name "=" q value q
        }
    }' >.schedhost-new && mv .schedhost-new .schedhost-environment

    # Both of these let a login succeed, so they come after the variables. Without this file a
    # login lands in tmux, and fails for want of a terminal.
    touch .no_auto_tmux
    mkdir -p .ssh
    grep -qsF "$public_key" .ssh/authorized_keys || printf '\n%s\n' "$public_key" >>.ssh/authorized_keys
)
