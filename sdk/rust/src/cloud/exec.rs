//! Runs the commands in the adapter's [`Access`](super::Access) on the host.

#[cfg(not(target_family = "wasm"))]
use super::script as host;
use super::{Command, Fault};
#[cfg(target_family = "wasm")]
use crate::glue::cloud::schedhost::plugin::exec as host;
pub use crate::glue::cloud::schedhost::plugin::exec::Output;

/// Runs the declared command of this name, with these values in its placeholders. Any exit code
/// is `Ok`.
pub fn run(command: &str, values: &[(&str, &str)]) -> Result<Output, Fault> {
    let values: Vec<_> = values.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    host::run(command, &values)
}

impl Command {
    /// Declares a command line, whose words may hold `{placeholders}`.
    pub fn new(name: &str, argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let argv = argv.into_iter().map(Into::into).collect();
        Self { name: name.into(), argv, env: Vec::new() }
    }

    /// Adds an environment variable, whose value may hold placeholders too.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }
}

impl Output {
    /// Returns the standard output if the program succeeded, and otherwise its error text.
    pub fn success(self) -> Result<String, String> {
        match (self.code, self.stderr.trim()) {
            (0, _) => Ok(self.stdout),
            (code, "") => Err(format!("it exited with code {code}")),
            (_, error) => Err(error.into()),
        }
    }
}
