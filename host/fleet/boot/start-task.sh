# shellcheck shell=sh disable=SC2154
# Starts the agent on a node of an external scheduler, which may have another processor than the
# submit host. The host sets the variables before this text.
[ ! -x "$other_agents-$(uname -m)" ] || agent=$other_agents-$(uname -m)
exec "$agent" --agent task "$member" "$metrics_variable" "$@"
