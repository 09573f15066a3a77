//! The launcher's settings, and the options of `arena` that follow from them.

use schedhost_sdk::delegation::{Handover, Span};
use serde::Deserialize;

/// Options that would hide the job from the commands that follow it.
const RESERVED_OPTIONS: [&str; 4] = ["--name", "--namespace", "-n", "--config"];

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Arena {
    pub kind: Kind,
    /// The pods' image. The default is the job's own `image`.
    pub image: Option<String>,
    pub namespace: Option<String>,
    pub kubeconfig: Option<String>,
    /// This and `memory` are in Kubernetes's notation, and default to what the job asks for.
    pub cpu: Option<String>,
    pub memory: Option<String>,
    /// The volumes to mount, each written as `CLAIM:PATH`.
    pub data: Vec<String>,
    /// A git repository, which is cloned under `code` in the working folder.
    pub sync_source: Option<String>,
    pub working_dir: Option<String>,
    pub tensorboard: bool,
    pub tensorboard_image: Option<String>,
    pub log_dir: Option<String>,
    pub rdma: bool,
    /// Further options for `arena submit`.
    pub args: Vec<String>,
    /// Whether a job stays in the cluster once it has ended, with its TensorBoard.
    pub keep: bool,
    /// The longest pause between two polls of the job and its log.
    pub poll: Span,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(clippy::enum_variant_names, reason = "these are Arena's names")]
pub enum Kind {
    TfJob,
    MpiJob,
    PyTorchJob,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::TfJob => "tfjob",
            Self::MpiJob => "mpijob",
            Self::PyTorchJob => "pytorchjob",
        }
    }
}

impl Default for Arena {
    fn default() -> Self {
        Self {
            kind: Kind::TfJob,
            image: None,
            namespace: None,
            kubeconfig: None,
            cpu: None,
            memory: None,
            data: Vec::new(),
            sync_source: None,
            working_dir: None,
            tensorboard: false,
            tensorboard_image: None,
            log_dir: None,
            rdma: false,
            args: Vec::new(),
            keep: true,
            poll: Span(10_000),
        }
    }
}

impl Arena {
    /// Returns an `arena` command for the configured cluster and namespace.
    pub fn command<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let cluster = [option("namespace", &self.namespace), option("config", &self.kubeconfig)];
        let words = ["arena"].into_iter().chain(words).map(String::from);
        words.chain(cluster.into_iter().flatten()).collect()
    }

    /// Returns the options that are the same for all kinds of job.
    pub fn submit_options(&self, handover: &Handover) -> Result<Vec<String>, String> {
        let is_reserved = |word: &&String| {
            word.split('=').next().is_some_and(|name| RESERVED_OPTIONS.contains(&name))
        };
        if let Some(argument) = self.args.iter().find(is_reserved) {
            return Err(format!(
                "with {argument} the launcher could not track the job; use the settings \
                 `namespace` and `kubeconfig`, and the job's own name"
            ));
        }
        if let Some(volume) = self.data.iter().find(|volume| !is_volume(volume)) {
            return Err(format!("{volume:?} is not a valid volume; write it as CLAIM:/PATH"));
        }
        let image = self.image.as_ref().or(handover.image.as_ref());
        let image = image.ok_or("it needs an image; give the job an `image`")?;
        let options = [
            Some(format!("--name={}", handover.name)),
            Some(format!("--image={image}")),
            self.sync_source.as_ref().map(|_| "--sync-mode=git".into()),
            option("sync-source", &self.sync_source),
            option("working-dir", &self.working_dir),
            self.tensorboard.then(|| "--tensorboard".into()),
            option("tensorboard-image", &self.tensorboard_image),
            option("logdir", &self.log_dir),
            self.rdma.then(|| "--rdma".into()),
        ];
        let volumes = self.data.iter().map(|volume| format!("--data={volume}"));
        Ok(options.into_iter().flatten().chain(volumes).collect())
    }
}

pub fn option(name: &str, value: &Option<String>) -> Option<String> {
    value.as_ref().map(|value| format!("--{name}={value}"))
}

fn is_volume(text: &str) -> bool {
    text.split_once(":/").is_some_and(|(claim, path)| !claim.is_empty() && !path.contains(':'))
}
