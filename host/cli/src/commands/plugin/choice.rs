//! The arguments with which several subcommands name a plugin.

use clap::Args;
use schedhost_spec::config::values::parse_setting;
use serde_json::Value;

/// A plugin with its settings.
#[derive(Args)]
pub struct Choice {
    /// A .wasm file, or the name of a built-in plugin
    pub plugin: String,
    /// Give the plugin a setting
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub settings: Vec<(String, Value)>,
}
