//! Starts, watches and stops processes.

pub mod descendants;
mod hooks;
mod log;
mod memory_kills;
pub mod monitor;
mod peers;
pub mod program;
pub mod record;
pub mod run;
pub mod running;
mod signalling;
pub mod spawner;
pub mod stop;
pub mod supervisor;
pub mod table;
pub mod time_limit;
