//! The agent, which does all of schedhost's work on a machine: see docs/contributing/agent.md.
//!
//! One agent serves one connection, and keeps nothing that matters in memory. Each of a job's
//! processes has a supervisor, which is another run of this binary and outlives the agent.

mod call;
mod checkpoint;
mod codec;
mod environment;
mod failure;
mod files;
mod gpu_claims;
mod machine;
mod member;
mod mode;
mod offline_snapshot;
mod process;
mod server;
mod thread_pool;
mod transfer;
mod usage;

use std::{env, io, process::ExitCode};

use mode::Mode;
pub use schedhost_protocol::AGENT_ARGUMENT;
use schedhost_protocol::{Failure, GREETING};

/// Runs the mode that the command line names after [`AGENT_ARGUMENT`].
pub fn main() -> ExitCode {
    let code = run().unwrap_or_else(|failure| {
        eprintln!("schedhost: {failure}");
        1
    });
    ExitCode::from(code as u8)
}

fn run() -> Result<i32, Failure> {
    let mut arguments = env::args_os().skip(2);
    let mode = arguments.next().and_then(|name| Mode::named(name.to_str()?));
    let mode = mode.ok_or_else(|| Failure::new("only the scheduler runs this program"))?;
    let arguments: Vec<_> = arguments.collect();
    // The path is looked up now, before the binary can be replaced or the folder is changed.
    mode::own_path();
    match mode {
        Mode::Check => println!("{GREETING}"),
        Mode::Serve => server::serve()?,
        Mode::Supervise => process::supervisor::serve()?,
        Mode::Program => return process::program::run(mode::read_input(io::stdin())?),
        Mode::TimeLimit => process::time_limit::enforce(mode::read_input(io::stdin())?)?,
        Mode::Enter => return member::enter::enter(&arguments),
        Mode::ExternalTask => return member::external_task::run(&arguments),
        Mode::Activated => return environment::job::run_after_activation(arguments),
        Mode::Codec => codec::serve()?,
        Mode::PrintEnvironment => environment::base::print()?,
    }
    Ok(0)
}
