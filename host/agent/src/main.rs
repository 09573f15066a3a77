//! The agent as a binary of its own.

use std::process::ExitCode;

fn main() -> ExitCode {
    schedhost_agent::main()
}
