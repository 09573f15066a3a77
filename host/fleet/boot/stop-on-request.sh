# shellcheck shell=sh
# Runs beside the watchdog of `doctor --rent`, and calls the adapter's `stop_machine` on request.
until f=$(login_home)/.schedhost/stop; rm "$f"; do sleep 1; done &&
    { (stop_machine); echo "=$?"; } >"$f.log" 2>&1 &
