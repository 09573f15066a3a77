//! Puts the local machine and machines that are reached over SSH behind one interface.
//!
//! All work on a machine is done by its agent, which this crate uploads and starts. All state is in
//! files there, so each step here is safe to repeat. A step that loses its connection waits for the
//! next one and runs again. Callers see only real failures, and cancel by dropping.

mod bootstrap;
mod checkpoint;
mod checkup;
mod download;
mod error;
mod exchange;
mod facts;
mod failure_line;
mod forward;
mod kit;
mod lease;
mod link;
mod logs;
mod machine;
mod member;
mod monitor;
mod outputs;
mod packages;
mod peers;
mod prepare;
mod probe;
mod process;
mod quote;
mod script_file;
mod session;
mod spec;
mod submit_host;
mod subscriptions;
mod transport;
mod upload;
mod usage;
mod variables;
mod watchdog;
mod workspace;

pub use checkpoint::{CheckpointSync, Fetched, snapshot_plan};
pub use checkup::{Checkup, Python, StopProgress, checkup_watchdog};
pub use error::{Error, ErrorKind};
pub use exchange::Exchange;
pub use forward::Forward;
pub use lease::LeaseTerms;
pub use logs::{LogListener, Logs};
pub use machine::{Machine, MachineEvent};
pub use member::retired_path;
pub use monitor::{Status, Watch};
pub use outputs::remove_spool;
pub use packages::Packages;
pub use peers::{Peer, check_peers};
pub use prepare::{InputFile, Inputs, Preparation};
pub use process::Process;
pub use quote::command_line;
pub use schedhost_protocol::Mask;
pub use schedhost_ssh::Rented;
pub use script_file::ScriptFile;
pub use spec::{IgnoredGpuProcesses, MachineSpec};
pub use submit_host::SubmitHost;
pub use transport::{Access, Login};
pub use upload::GrowingFile;
pub use usage::{LiveUsage, Sampling, SamplingRequest};
pub use variables::{Secrets, Variables};
pub use watchdog::watchdog;
pub use workspace::{RunLimit, Workspace};
