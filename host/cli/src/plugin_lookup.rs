//! Finds a plugin by name, among the files of this machine and the built-ins.

use std::{borrow::Cow, cell::RefCell, collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use schedhost_compat::read_with_limit;
use schedhost_core::PluginRef;
use schedhost_daemon::admission::FindPlugin;
use schedhost_runtime::Plugins;
use schedhost_sandbox::{MAX_PLUGIN_BYTES, Plugin, Problem, Sandbox, builtin, builtin_names};
use schedhost_spec::config::suggestion;

use crate::project::{Folder, Project};

/// Reads a plugin's code. The name is tried as a path from the current folder, then as
/// `in_project`, then as a built-in. Only a built-in's bytes are borrowed.
pub fn read_code(name: &str, in_project: &Path) -> Result<Cow<'static, [u8]>> {
    // A script called `torchrun` in the project must not hide the built-in.
    let may_be_file = builtin(name).is_none() || name.ends_with(".wasm");
    if let Some(path) = [Path::new(name), in_project].iter().find(|p| may_be_file && p.is_file()) {
        let bytes = read_with_limit(path, MAX_PLUGIN_BYTES)
            .with_context(|| format!("cannot read the plugin {}", path.display()))?;
        return bytes
            .map(Cow::Owned)
            .with_context(|| format!("plugin {name} {}", Problem::TooLarge));
    }
    builtin(name).map(Cow::Borrowed).with_context(|| {
        let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
        let suggestion = suggestion(&stem, builtin_names());
        format!("plugin {name} is neither a file nor a built-in; {suggestion}")
    })
}

/// Loads a plugin for a command that reads no config and keeps no state.
pub fn load(sandbox: &Sandbox, name: &str, project: &Folder) -> Result<Plugin> {
    Ok(sandbox.load(name, &read_code(name, &project.0.join(name))?)?)
}

pub struct PluginLookup<'a> {
    pub project: &'a Project,
    pub plugins: Plugins,
    /// The plugin files that have been found, by name. Each is read and compiled once.
    files: RefCell<BTreeMap<String, (PluginRef, Vec<u8>)>>,
}

impl<'a> PluginLookup<'a> {
    pub fn new(project: &'a Project) -> Result<Self> {
        Ok(Self { project, plugins: Plugins::without_store()?, files: RefCell::default() })
    }

    /// Returns the name and code of each plugin file that has been found so far.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        self.files.borrow().iter().map(|(name, (_, code))| (name.clone(), code.clone())).collect()
    }
}

impl FindPlugin for PluginLookup<'_> {
    fn plugins(&self) -> &Plugins {
        &self.plugins
    }

    fn find(&self, name: &str) -> Result<PluginRef> {
        if let Some((plugin, _)) = self.files.borrow().get(name) {
            return Ok(plugin.clone());
        }
        let Cow::Owned(code) = read_code(name, &self.project.host_path(name.as_ref()))? else {
            return Ok(PluginRef::builtin(name));
        };
        let plugin = self.plugins.import(name, &code)?;
        self.files.borrow_mut().insert(name.to_owned(), (plugin.clone(), code));
        Ok(plugin)
    }
}

pub fn is_same_plugin(one: &str, other: &str) -> bool {
    one == other || builtin(one).is_some_and(|bytes| builtin(other) == Some(bytes))
}
