//! Builds one role from its config keys. A job without `roles` has a single implicit role.

use std::{fmt::Display, num::NonZero, path::Path, time::Duration};

use itertools::Itertools;
use schedhost_core::{Needs, OnLoss, RentalRequirements, Role, WHOLE};
use schedhost_fleet::command_line;
use serde::Serialize;

use super::{error::KeyProblem, request::JobRequest};
use crate::{
    config::{
        self, Command, Job,
        values::{Gpus, Text},
    },
    matrix::Point,
};

pub(super) const MAX_NODES: u32 = 1024;
const DEFAULT_LINGER: Duration = Duration::from_secs(120);

/// One role, before a sweep's values are filled in.
pub(super) struct RoleTemplate<'a> {
    keys: RoleKeys<'a>,
    command: Command,
    /// The role without its commands and slots, which depend on the sweep's values.
    pub role: Role,
}

struct RoleKeys<'a> {
    request: &'a JobRequest,
    /// The project's folder, for messages.
    folder: &'a Path,
    /// The role's name and its own keys.
    table: Option<(&'a str, &'a config::Role)>,
    /// The job's keys, overridden by the role's own.
    job: Job,
}

impl<'a> RoleTemplate<'a> {
    pub fn new(
        request: &'a JobRequest,
        folder: &'a Path,
        table: Option<(&'a str, &'a config::Role)>,
    ) -> Result<Self, KeyProblem> {
        let plain = config::Role::default();
        let (name, own) = table.unwrap_or(("worker", &plain));
        let keys = RoleKeys { request, folder, table, job: request.keys.with_role(own) };
        let command = keys.command()?;
        // The pattern has no `..`, so that a new key of roles does not compile until it is handled.
        // The keys that are ignored here were merged into `keys.job`.
        let config::Role {
            leads,
            follows_checkpoint,
            linger,
            ref resume_args,
            command: _,
            nodes: _,
            on_loss: _,
            gpus: _,
            gpu: _,
            vram: _,
            cpus: _,
            memory: _,
            cloud: _,
            spot: _,
            max_price: _,
            disk: _,
            image: _,
            cuda: _,
        } = *own;
        if !follows_checkpoint && linger.is_some() {
            return Err(
                keys.error("linger", "`linger` is for a role with `follows_checkpoint = true`")
            );
        }
        let resumes = resume_args.as_ref().is_some_and(|words| !words.0.is_empty());
        if keys.job.checkpoint.is_none() && (follows_checkpoint || resumes) {
            let key = if resumes { "resume_args" } else { "follows_checkpoint" };
            let remedy = "name the folder that the job saves to in its `checkpoint`";
            return Err(
                keys.error(key, format!("`{key}` has no effect without a checkpoint; {remedy}"))
            );
        }
        // Nothing depends on a checkpoint follower, so its loss is no reason to restart the job.
        let default_rule = if follows_checkpoint { OnLoss::Replace } else { OnLoss::Restart };
        let role = Role {
            name: name.to_owned(),
            needs: if request.mock { Needs::default() } else { keys.needs()? },
            threads: keys.threads(),
            requirements: keys.requirements(),
            on_loss: keys.job.on_loss.map_or(default_rule, |rule| rule.0),
            follows_checkpoint,
            linger: linger.map_or(DEFAULT_LINGER, |period| period.0),
            leads: leads.unwrap_or(false),
            command: Vec::new(),
            resume_command: None,
            slots: 0,
            optional_slots: 0,
        };
        Ok(Self { keys, command, role })
    }

    /// Fills in one point of the sweep. In a job with `roles`, the result may have no slots.
    pub fn at(&self, point: &Point) -> Result<Role, KeyProblem> {
        let RoleKeys { job, table, .. } = &self.keys;
        let error = |message: String| self.keys.error("nodes", message);
        let count = |template: &String| {
            let text = point.fill(template);
            match text.parse::<u64>() {
                Ok(count) if count <= u64::from(MAX_NODES) => Ok(count as u32),
                Ok(_) => Err(error(format!("a job can have at most {MAX_NODES} nodes"))),
                Err(_) if text.contains('{') => {
                    Err(error(format!("{text} is not a key of `matrix`")))
                }
                Err(_) => Err(error(format!("expected a whole number, not {text:?}"))),
            }
        };
        let (min, max) = match &job.nodes {
            Some(nodes) => (count(&nodes.min)?, count(&nodes.max)?),
            None => (1, 1),
        };
        if min > max {
            return Err(error(format!("the minimum, {min}, is above the maximum, {max}")));
        } else if min == 0 && table.is_none() {
            return Err(error("expected a whole number from 1".into()));
        } else if min == 0 && self.role.leads {
            return Err(error("a role that leads needs at least one node".into()));
        }
        let min = job.min_nodes.map_or(min, |least| max.min(least.get().into()));
        let resume_args = &job.resume_args.0;
        Ok(Role {
            command: argv(&self.command, &[], point),
            resume_command: (!resume_args.is_empty())
                .then(|| argv(&self.command, resume_args, point)),
            slots: max,
            optional_slots: max - min,
            ..self.role.clone()
        })
    }

    /// Returns the strings that may hold placeholders for a sweep's values.
    pub fn templates(&self) -> impl Iterator<Item = &String> {
        let words = match &self.command {
            Command::Argv(argv) => argv.as_slice(),
            Command::Shell(line) => std::slice::from_ref(line),
        };
        let nodes = self.keys.job.nodes.iter().flat_map(|nodes| [&nodes.min, &nodes.max]);
        let resume_args = self.keys.job.resume_args.0.iter().map(|word| &word.0);
        words.iter().chain(nodes).chain(resume_args)
    }

    /// Returns all the text that is copied into each job of a sweep, for estimating their size.
    pub fn unfilled_text(&self) -> impl Serialize {
        (&self.role, self.templates().collect_vec())
    }

    pub fn leaves_gpus_unset(&self) -> bool {
        self.role.needs.gpus == 0 && self.keys.job.gpus.is_none()
    }
}

impl RoleKeys<'_> {
    fn error(&self, key: &str, message: impl Display) -> KeyProblem {
        match self.table {
            Some((name, _)) => KeyProblem::at(&["roles", name, key], message),
            None => KeyProblem::new(key, message),
        }
    }

    fn command(&self) -> Result<Command, KeyProblem> {
        let job = &self.job;
        let missing = &self.request.files.missing;
        let script = match (&job.command, &job.script) {
            (Some(_), None) if job.lr.is_some() || job.batch_size.is_some() => {
                let key = if job.lr.is_some() { "lr" } else { "batch_size" };
                return Err(self.error(
                    key,
                    format!("{key} is for a job module (`script`); pass it in the command instead"),
                ));
            }
            (Some(Command::Argv(argv)), None)
                if argv.first().is_some_and(|program| {
                    program.contains(' ') && missing.contains(Path::new(program))
                }) =>
            {
                let problem = format!(
                    "there is no program {:?}; give each argument as its own string, or the whole \
                     command as one string",
                    argv[0]
                );
                return Err(self.error("command", problem));
            }
            (Some(command), None) => return Ok(command.clone()),
            (None, Some(script)) => &script.0,
            _ if self.table.is_some() => {
                return Err(self.error("command", "give this role, or its job, a `command`"));
            }
            _ => return Err(self.error("command", "give either `command` or `script`")),
        };
        if missing.contains(script) {
            let folder = self.folder.display();
            return Err(self.error(
                "script",
                format!("the script {} does not exist in {folder}", script.display()),
            ));
        }
        let swept = |key: &str, fixed: String| {
            if job.matrix.contains_key(key) { format!("{{{key}}}") } else { fixed }
        };
        let lr = swept("lr", job.lr.map_or(0.01, |lr| lr.0).to_string());
        let batch_size = swept("batch_size", job.batch_size.map_or(64, NonZero::get).to_string());
        let script = Path::new(".").join(script).display().to_string();
        let argv =
            ["python3", "-m", "schedhost.job", &script, "--lr", &lr, "--batch-size", &batch_size];
        Ok(Command::Argv(argv.map(String::from).into()))
    }

    fn needs(&self) -> Result<Needs, KeyProblem> {
        let job = &self.job;
        let vram_mib = job.vram.map_or(0, |memory| memory.0);
        let has_gpu_requirement = job.gpu.is_some() || vram_mib > 0;
        let sharers = self.request.defaults.gpu_sharers.map_or(1, |sharers| sharers.get().into());
        let (gpus, gpu_share) = match job.gpus.unwrap_or(Gpus::Whole(has_gpu_requirement.into())) {
            Gpus::Whole(count) => (count, WHOLE / sharers),
            Gpus::Share(share) => (1, share),
            Gpus::Auto => (1, WHOLE),
        };
        if job.gpu.as_ref().is_some_and(|model| !model.contains(char::is_alphanumeric)) {
            return Err(self.error("gpu", "a GPU model is a name, such as \"RTX 4090\""));
        }
        if job.gpu.as_ref().is_some_and(|model| model.parse::<u8>().is_ok()) {
            return Err(self.error("gpu", "`gpu` names a model; `gpus` is their number"));
        }
        Ok(Needs {
            cpus: job.cpus.map_or(WHOLE, |cpus| cpus.thousandths()),
            memory_mib: job.memory.map_or(0, |memory| memory.0),
            gpus,
            gpu_share,
            gpu_model: job.gpu.clone(),
            vram_mib,
            gpus_optional: job.gpus == Some(Gpus::Auto),
        })
    }

    /// Returns the thread count that `cpus` implies. `cpus = 0` reserves nothing, so it implies
    /// none.
    fn threads(&self) -> Option<u32> {
        let cpus = self.job.cpus?.thousandths();
        (cpus > 0).then(|| (cpus / WHOLE).max(1))
    }

    fn requirements(&self) -> RentalRequirements {
        let job = &self.job;
        RentalRequirements {
            clouds: job.cloud.0.iter().filter(|_| !self.request.mock).unique().cloned().collect(),
            spot: job.spot.unwrap_or(false),
            max_price: job.max_price.map(|price| price.0),
            disk_gb: job.disk.map(|disk| disk.gigabytes()),
            image: job.image.clone(),
            cuda: job.cuda.map(|version| version.0),
        }
    }
}

fn argv(command: &Command, arguments: &[Text], point: &Point) -> Vec<String> {
    let more = arguments.iter().map(|word| point.fill(&word.0));
    let line = match command {
        Command::Argv(argv) => return argv.iter().map(|w| point.fill(w)).chain(more).collect(),
        Command::Shell(line) if arguments.is_empty() => point.fill_shell(line),
        Command::Shell(line) => {
            format!("{} {}", point.fill_shell(line.trim_end()), command_line(more))
        }
    };
    vec!["sh".into(), "-c".into(), line]
}
