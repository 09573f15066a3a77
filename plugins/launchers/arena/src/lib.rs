//! A delegator that submits jobs to Kubernetes through Arena.

mod command;
mod logs;
mod replicas;
mod status;
#[cfg(test)]
mod tests;

use command::PodCommand;
use schedhost_sdk::{
    delegation::{Commands, Delegator, Excerpt, Handover, Output, Receipt, Span, Status, argv},
    launcher::{Launch, Plan},
};
use serde::Deserialize;

/// Options that would hide the job from the commands that follow it.
const RESERVED_OPTIONS: [&str; 4] = ["--name", "--namespace", "-n", "--config"];

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Arena {
    kind: Kind,
    /// The pods' image. The default is the job's own `image`.
    image: Option<String>,
    namespace: Option<String>,
    kubeconfig: Option<String>,
    /// This and `memory` are in Kubernetes's notation, and default to what the job asks for.
    cpu: Option<String>,
    memory: Option<String>,
    /// The volumes to mount, each written as `CLAIM:PATH`.
    data: Vec<String>,
    /// A git repository, which is cloned under `code` in the working folder.
    sync_source: Option<String>,
    working_dir: Option<String>,
    tensorboard: bool,
    tensorboard_image: Option<String>,
    log_dir: Option<String>,
    rdma: bool,
    /// Further options for `arena submit`.
    args: Vec<String>,
    /// Whether a job stays in the cluster once it has ended, with its TensorBoard.
    keep: bool,
    /// The longest pause between two polls of the job and its log.
    poll: Span,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(clippy::enum_variant_names, reason = "these are Arena's names")]
enum Kind {
    TfJob,
    MpiJob,
    PyTorchJob,
}

impl Kind {
    fn name(self) -> &'static str {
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

impl Delegator for Arena {
    const SHARES_FILES: bool = false;

    fn delegate(
        &self,
        launch: &Launch,
        plan: Plan,
        handover: &Handover,
    ) -> Result<Commands, String> {
        if let Some(secret) = launch.secrets.first() {
            return Err(format!(
                "Arena takes variables only on its command line, where others could read {secret}; \
                 remove `secrets`, and have the job read it from a volume"
            ));
        }
        let PodCommand { line, env } = PodCommand::new(self.kind, launch, &plan)?;
        let mut submit = self.arena(["submit", self.kind.name()]);
        submit.extend(self.options(handover)?);
        submit.extend(replicas::options(self, launch)?);
        submit.extend(env.iter().map(|(name, value)| format!("--env={name}={value}")));
        submit.extend(self.args.iter().cloned().chain([line]));

        let job_command = |verb: &str, options: &[&str]| {
            let words = [verb, &handover.name, "--type", self.kind.name()];
            self.arena(words.into_iter().chain(options.iter().copied()))
        };
        let from_cursor = argv(["sh", "-c", logs::FROM_CURSOR, "sh"]);
        Ok(Commands {
            logs: Some([from_cursor, job_command("logs", &["--timestamps"])].concat()),
            clean_up: (!self.keep).then(|| job_command("delete", &[])),
            pause: self.poll.0,
            ..Commands::new(submit, job_command("get", &["-o", "json"]), job_command("delete", &[]))
        })
    }

    fn read_receipt(&self, output: &Output) -> Receipt {
        status::receipt(output)
    }

    fn read_status(&self, _: &str, output: &Output) -> Result<Status, String> {
        status::read(output)
    }

    fn read_logs(&self, cursor: &str, output: &Output) -> Result<Excerpt, String> {
        output.text().map(|_| logs::read(cursor, &output.stdout))
    }
}

impl Arena {
    fn arena<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let place = [option("namespace", &self.namespace), option("config", &self.kubeconfig)];
        let words = ["arena"].into_iter().chain(words).map(String::from);
        words.chain(place.into_iter().flatten()).collect()
    }

    /// Returns the options that are the same for all kinds of job.
    fn options(&self, handover: &Handover) -> Result<Vec<String>, String> {
        let is_reserved = |word: &&String| {
            word.split('=').next().is_some_and(|it| RESERVED_OPTIONS.contains(&it))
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

fn option(name: &str, value: &Option<String>) -> Option<String> {
    value.as_ref().map(|value| format!("--{name}={value}"))
}

fn is_volume(text: &str) -> bool {
    text.split_once(":/").is_some_and(|(claim, path)| !claim.is_empty() && !path.contains(':'))
}

schedhost_sdk::export_delegator!(Arena);
