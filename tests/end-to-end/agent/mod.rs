//! Tests the agent: how it gets onto a machine, and what it does there with and without the host.

mod crashes;
mod installation;
mod processes;
mod secrets;
mod stopping;
mod takeover;
mod transfers;
