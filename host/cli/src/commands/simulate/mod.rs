//! `schedhost simulate`. It needs no project, and keeps no state.

mod trace;

use std::path::Path;

use anyhow::Result;
use schedhost_sandbox::Plugin;

use crate::{args::simulate::Simulate, output::report, plugin_lookup, project::Folder};

pub fn simulate(args: &Simulate, project: Option<&Path>) -> Result<()> {
    args.report.as_deref().map(report::create_parent).transpose()?;
    let (folder, sandbox) = (Folder::locate(project)?, schedhost_runtime::sandbox()?);
    let load = |name: &str| -> Result<Plugin> {
        Ok(sandbox.load(name, &plugin_lookup::bytes(name, &folder.0.join(name))?)?)
    };
    let plugins = args.contenders.0.iter().map(|contender| load(&contender.plugin));
    trace::compare(args, &plugins.collect::<Result<Vec<_>>>()?)
}
