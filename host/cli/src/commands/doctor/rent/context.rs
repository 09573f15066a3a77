//! What the steps of a test rental share.

use std::path::{Path, PathBuf};

use schedhost_core::CloudRules;
use schedhost_snapshot::BlobStore;

use crate::signals::Interruption;

/// The values that stay the same throughout one check.
pub struct Context<'a> {
    pub cloud: &'a str,
    pub rules: CloudRules,
    /// The prefix of the labels of this check's orders.
    pub prefix: String,
    /// A temporary folder, for the login key and the files that are transferred.
    pub scratch: &'a Path,
    pub blob_store: BlobStore,
    pub interruption: Interruption,
}

impl Context<'_> {
    pub fn key_file(&self) -> PathBuf {
        self.scratch.join("id_ed25519")
    }
}
