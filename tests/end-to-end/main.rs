//! schedhost as its users meet it: the binary, real processes and real OpenSSH servers.

#![allow(clippy::unwrap_used)]

mod authoring;
mod averaging;
mod checkpoints;
mod conformance;
mod containers;
mod control;
mod data;
mod delegation;
mod doctor;
mod environments;
mod faults;
mod gpus;
mod inputs;
mod jobs;
mod labml;
mod launchers;
mod limits;
mod local_sgd;
mod main_job;
mod manual;
mod metrics;
mod mistakes;
mod networks;
mod outputs;
mod overwriting;
mod policies;
mod preemption;
mod processes;
mod progress;
mod recovery;
mod released;
mod renting;
mod replay;
mod roles;
mod simulate;
mod simulate_market;
mod slow_links;
mod ssh;
mod sync;
mod terminal;
mod unequal;
mod world;
