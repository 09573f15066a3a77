//! The arguments of `plugin`.

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// List the built-in plugins
    List,
}
