//! The arguments of `plugin`.

use std::path::PathBuf;

use clap::{
    Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
};
use schedhost_sandbox::PluginKind;

use super::choice::Choice;
use crate::args::Format;

#[derive(Subcommand)]
pub enum Command {
    /// Create a working plugin in Rust, with a test
    New {
        /// The name of the plugin and of its new folder
        #[arg(value_name = "NAME")]
        folder: PathBuf,
        /// The kind of plugin
        #[arg(long, value_parser = kind())]
        kind: PluginKind,
    },
    /// Build a Rust plugin, and print its file's name
    Build {
        /// The plugin's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// If Rust has no wasm target here, download a Rust from conda-forge without asking
        #[arg(short, long)]
        yes: bool,
        /// Replace the .wasm file even if it is not a plugin
        #[arg(long)]
        force: bool,
    },
    /// Show a plugin's kind, version and settings, and the access that it asks for
    Inspect {
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        format: Format,
    },
    /// Replace a policy of the running scheduler, and leave its jobs as they are
    Swap(Choice),
    /// Check that a plugin follows the rules of its kind
    Test(Box<super::test::Test>),
    /// List the built-in plugins
    List {
        #[command(flatten)]
        format: Format,
    },
}

fn kind() -> impl TypedValueParser<Value = PluginKind> {
    PossibleValuesParser::new(PluginKind::ALL.map(PluginKind::interface)).try_map(|name| {
        PluginKind::ALL
            .into_iter()
            .find(|kind| kind.interface() == name)
            .ok_or("there is no such kind")
    })
}
