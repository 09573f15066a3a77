//! Validates a batch, and makes its specs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use schedhost_api::requests::Batch;
use schedhost_core::PluginRef;
use schedhost_runtime::{MOCK_MACHINE, Plugins};
use schedhost_snapshot::BlobStore;
use schedhost_spec::draft::{Context, Draft, DraftError, Drafter, sort_by_dependencies};

use super::{
    launchers::{FindPlugin, LaunchersOf},
    renting::{CloudFacts, prepare_renting},
    uploads::StoredUploads,
};

pub(crate) struct Admitted {
    /// The job tables, each after those that it depends on.
    pub drafts: Vec<Draft>,
    pub warnings: Vec<String>,
}

pub(crate) fn admit(
    batch: &Batch,
    plugins: &Plugins,
    blob_store: &BlobStore,
    clouds: &CloudFacts,
) -> Result<Admitted> {
    let Batch { project, jobs, machines, uploads } = batch;
    ensure!(project.is_absolute(), "the project's path must be absolute");
    let uploaded_plugins = UploadedPlugins { plugins, blobs: &uploads.plugins };
    let launchers = &LaunchersOf(&uploaded_plugins);
    let mut drafter =
        Drafter::new(Context { folder: project, machines, mock_machine: MOCK_MACHINE, launchers });
    let mut uploads = StoredUploads::load(uploads, blob_store)?;
    let mut drafts = Vec::new();
    let mut warnings = Vec::new();
    for job in jobs {
        let name_the_key = |error| match error {
            DraftError::Key(problem) => {
                anyhow::anyhow!("job {}, key `{}`: {problem}", job.name, problem.path.join("."))
            }
            other => other.into(),
        };
        // Warnings about keys are left to the client, which can point at their lines.
        let (mut draft, _) = drafter.draft(job).map_err(name_the_key)?;
        uploads.attach(&mut draft.specs)?;
        warnings.extend(prepare_renting(&mut draft, machines, clouds, plugins)?);
        drafts.push(draft);
    }
    Ok(Admitted { drafts: sort_by_dependencies(drafts)?, warnings })
}

struct UploadedPlugins<'a> {
    plugins: &'a Plugins,
    /// The blob of each plugin file, by name.
    blobs: &'a BTreeMap<String, String>,
}

impl FindPlugin for UploadedPlugins<'_> {
    fn plugins(&self) -> &Plugins {
        self.plugins
    }

    fn find(&self, name: &str) -> Result<PluginRef> {
        Ok(PluginRef { blob: self.blobs.get(name).cloned(), ..PluginRef::builtin(name) })
    }
}
