//! `simulate` compares policies on a virtual clock. It needs no project, and keeps no state.

mod market;
mod trace;

use std::path::Path;

use anyhow::{Context, Result};
use schedhost_sandbox::{DEFAULT_PLACEMENT, builtin};

use crate::{args::simulate::Simulate, plugin_lookup, project::Folder};

pub fn simulate(args: &Simulate, project: Option<&Path>) -> Result<()> {
    let folder = Folder::locate(project)?;
    let sandbox = schedhost_runtime::sandbox()?;
    let load = |name| plugin_lookup::load(&sandbox, name, &folder);
    let plugins = args.contenders.0.iter().map(|contender| load(&contender.name));
    let plugins = plugins.collect::<Result<Vec<_>>>()?;
    let Some(file) = &args.market.availability else { return trace::compare(args, &plugins) };
    let placement = builtin(DEFAULT_PLACEMENT).context("the default policy is not built in")?;
    market::compare(args, file, &plugins, &sandbox.load(DEFAULT_PLACEMENT, placement)?)
}
