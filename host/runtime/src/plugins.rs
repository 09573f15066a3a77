//! Resolves a plugin reference, from a job or from the fleet's settings, to compiled code.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use schedhost_core::PluginRef;
use schedhost_sandbox::{Limits, Plugin, Sandbox};
use schedhost_snapshot::BlobStore;

use crate::cache_folder;

/// A reference's name and blob.
type Key = (String, Option<String>);

static COMPILER: OnceLock<PathBuf> = OnceLock::new();

/// Creates a sandbox that keeps compiled code in the user's cache.
pub fn sandbox() -> Result<Sandbox> {
    // The cache has a folder of its own, because wasmtime prunes any other files that it finds
    // there.
    let cache = cache_folder().map(|cache| cache.join("compiled"));
    let sandbox = Sandbox::new(cache.as_deref(), Limits::default()).map_err(|why| anyhow!(why))?;
    Ok(match COMPILER.get() {
        Some(program) => sandbox.with_compiler(program.clone()),
        None => sandbox,
    })
}

#[derive(Clone)]
pub struct Plugins {
    sandbox: Sandbox,
    /// The daemon reads uploaded plugin files from here. A client has only those that it imports.
    blob_store: Option<BlobStore>,
    loaded: Arc<Mutex<HashMap<Key, Plugin>>>,
}

impl Plugins {
    /// Names the program in whose processes every later sandbox compiles plugin files.
    pub fn set_compiler(program: PathBuf) {
        COMPILER.set(program).ok();
    }

    pub fn new(blob_store: BlobStore) -> Result<Self> {
        Ok(Self { blob_store: Some(blob_store), ..Self::without_store()? })
    }

    pub fn without_store() -> Result<Self> {
        Ok(Self { sandbox: sandbox()?, blob_store: None, loaded: Arc::default() })
    }

    /// Compiles a plugin file. A daemon can use the reference once the file has been uploaded.
    pub fn import(&self, name: &str, bytes: &[u8]) -> Result<PluginRef> {
        let plugin = self.sandbox.load(name, bytes)?;
        let blob = Some(BlobStore::id_of(bytes));
        self.loaded.lock().insert((name.to_owned(), blob.clone()), plugin);
        Ok(PluginRef { name: name.to_owned(), blob, settings: serde_json::Map::new() })
    }

    pub fn load(&self, PluginRef { name, blob, .. }: &PluginRef) -> Result<Plugin> {
        let key = (name.clone(), blob.clone());
        // The lock is held while compiling, so that a gang's members do not all compile the same
        // code.
        let mut loaded = self.loaded.lock();
        if let Some(plugin) = loaded.get(&key) {
            return Ok(plugin.clone());
        }
        let plugin = match blob {
            Some(blob) => {
                let missing = || format!("the code of plugin {name} has not been read");
                let blob_store = self.blob_store.as_ref().with_context(missing)?;
                self.sandbox.load(name, &blob_store.get(blob)?)?
            }
            None => {
                let bytes = schedhost_sandbox::builtin(name)
                    .with_context(|| format!("{name} is not a built-in plugin"))?;
                self.sandbox.load(name, bytes)?
            }
        };
        loaded.insert(key, plugin.clone());
        Ok(plugin)
    }
}
