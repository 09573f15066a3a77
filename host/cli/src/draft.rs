//! From a job's entry, and the flags that outrank it, to the specs that are submitted.

use std::{collections::BTreeMap, fmt::Display, num::NonZero, path::Path, time::Duration};

use anyhow::{Error, Result, anyhow, bail};
use itertools::Itertools;
use schedhost_core::{
    Checkpoint, DataSource, Environment, JobSpec, Needs, PluginRef, Role, Setup, WHOLE, Wish,
};
use schedhost_fleet::command_line;
use schedhost_runtime::protocol::MOCK_MACHINE;
use schedhost_sandbox::{Kind, PLAIN_LAUNCHER};

use crate::{
    args::{JobFlags, renting::RentFlags},
    clouds::COMPOSE,
    config::{
        Data, Job,
        values::{Command, Gpus, ProjectPath, Text},
    },
    local_sgd,
    matrix::{self, Point},
    output::terminal::warn,
    plugin_lookup::Lookup,
    project::Project,
};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
const DEFAULT_CHECKPOINT_EVERY: Duration = Duration::from_secs(10);
const MAX_NODES: u16 = 1024;

/// One entry: a job, or a sweep. Its specs lack only the snapshot.
#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub specs: Vec<JobSpec>,
    pub max_parallel: Option<u32>,
    pub after: Vec<String>,
}

pub struct Drafter<'a> {
    pub project: &'a Project,
    pub lookup: &'a Lookup<'a>,
    pub name: &'a str,
    pub job: &'a Job,
    /// Whether the job is in the config file, so that an error can point at its line.
    pub is_configured: bool,
    pub mock: bool,
}

impl Job {
    pub fn apply(&mut self, flags: &JobFlags) {
        macro_rules! replace {
            ($($key:ident)*) => { $(self.$key = flags.$key.clone().or(self.$key.take());)* };
        }
        if flags.activate.is_some() || flags.environment.is_some() {
            (self.activate, self.environment) = (None, None);
        }
        replace!(nodes gpus gpu vram cpus memory priority retries max_wait max_run grace);
        replace!(activate environment rounds local_steps lr batch_size checkpoint);
        replace!(estimate deadline);
        replace!(round_time min_nodes quorum round_grace outer outer_lr outer_momentum);
        self.apply_renting(&flags.rent);
        if !flags.on.is_empty() {
            self.on.0.clone_from(&flags.on);
        }
        self.env.extend(flags.env.iter().map(|(name, value)| (name.clone(), Text(value.clone()))));
        self.secrets.0.extend(flags.secrets.clone());
        self.tags.0.extend(flags.tags.clone());
        self.after.0.extend(flags.after.clone());
        self.outputs.0.extend(flags.outputs.clone());
        self.ports.0.extend(flags.ports.clone());
    }

    fn apply_renting(&mut self, flags: &RentFlags) {
        let clouds = flags.clouds.iter().cloned().chain(flags.compose.then(|| COMPOSE.into()));
        if let clouds @ [_, ..] = clouds.collect_vec().as_slice() {
            self.cloud.0 = clouds.to_vec();
        }
        self.spot = flags.spot.or(self.spot);
        self.max_price = flags.max_price.or(self.max_price);
        self.disk = flags.disk.or(self.disk);
        self.image = flags.image.clone().or(self.image.take());
        self.cuda = flags.cuda.or(self.cuda);
    }
}

impl Drafter<'_> {
    pub fn draft(&self) -> Result<Draft> {
        let Self { job, name, .. } = *self;
        if name.is_empty()
            || name.parse::<u64>().is_ok()
            || name.contains(|c: char| c == '[' || c.is_control())
        {
            bail!(
                "{name:?} cannot name a job: a number would pass for an id, and [ marks a \
                 sweep's values"
            );
        }
        let (command, base) = (self.command()?, self.base()?);
        let points = matrix::points(&job.matrix).map_err(|why| self.error("matrix", why))?;
        self.warn_of_unused_keys(&command);
        let spec = |point| {
            let mut spec = at_point(&base, &command, point);
            spec.checkpoint = self.checkpoint(point)?;
            spec.roles[0].resume_command = resume_command(&command, &job.resume_args.0, point);
            anyhow::Ok(spec)
        };
        Ok(Draft {
            name: name.to_owned(),
            specs: points.iter().map(spec).try_collect()?,
            max_parallel: job.max_parallel.map(NonZero::get),
            after: job.after.0.clone(),
        })
    }

    fn error(&self, key: &str, message: impl Display) -> Error {
        match self.is_configured {
            true => self.project.source.error(&["jobs", self.name, key], message),
            false => anyhow!("{message:#}"),
        }
    }

    fn command(&self) -> Result<Command> {
        let job = self.job;
        let script = match (&job.command, &job.script) {
            (Some(_), None) if job.lr.is_some() || job.batch_size.is_some() => {
                let key = if job.lr.is_some() { "lr" } else { "batch_size" };
                bail!(self.error(
                    key,
                    format!("{key} is for a job module (`script`); pass it in the command instead")
                ))
            }
            (Some(Command::Argv(argv)), None)
                if argv[0].contains(' ') && !self.project.folder.join(&argv[0]).exists() =>
            {
                let problem = format!(
                    "there is no program {:?}; \
                     give each word apart, or the whole command as one string",
                    argv[0]
                );
                bail!(self.error("command", problem))
            }
            (Some(command), None) => return Ok(command.clone()),
            (None, Some(script)) => &script.0,
            _ => bail!(self.error("command", "give either `command` or `script`")),
        };
        if !self.project.folder.join(script).is_file() {
            let folder = self.project.folder.display();
            bail!(self.error(
                "script",
                format!("the script {} does not exist in {folder}", script.display())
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

    /// All that the jobs of a sweep have in common.
    fn base(&self) -> Result<JobSpec> {
        let Self { job, project, .. } = *self;
        let slots = job.nodes.map_or(1, NonZero::get);
        if slots > MAX_NODES {
            bail!(self.error("nodes", format!("a job can have at most {MAX_NODES} nodes")));
        }
        let mut env: BTreeMap<_, _> =
            job.env.iter().map(|(name, text)| (name.0.clone(), text.0.clone())).collect();
        let secrets = job.secrets.0.iter().map(|name| name.0.clone()).unique().collect_vec();
        if let Some(name) = secrets.iter().find(|name| env.contains_key(*name)) {
            bail!(self.error(
                "secrets",
                format!("{name} is in `env` too, which is stored; remove it there")
            ));
        }
        let mut nested =
            job.data.keys().tuple_windows().filter(|(outer, inner)| inner.0.starts_with(&outer.0));
        if let Some((outer, inner)) = nested.next() {
            let (outer, inner) = (outer.0.display(), inner.0.display());
            bail!(self.error(
                "data",
                format!("{inner} lies within {outer}; give each data set a path of its own")
            ));
        }
        if job.data.keys().any(|path| path.0 == Path::new(".")) {
            bail!(self.error("data", "a data set needs a path below the project's folder"));
        }
        let is_labml = project.labml.is_some();
        if is_labml {
            env.entry("PYTHONPATH".into()).or_insert(".:src".into());
        }
        let on = match &job.on.0 {
            _ if self.mock => vec![MOCK_MACHINE.to_owned()],
            // In labml, the file's order gives the node ranks.
            on if on.is_empty() && is_labml => project.machines.keys().cloned().collect(),
            on => on.iter().unique().cloned().collect(),
        };
        let needs = if self.mock { Needs::default() } else { self.needs()? };
        Ok(JobSpec {
            name: self.name.to_owned(),
            tags: job.tags.0.iter().unique().cloned().collect(),
            project: project.folder.clone(),
            snapshot: String::new(),
            sees_all_gpus: self.mock || (is_labml && needs.gpus == 0 && job.gpus.is_none()),
            roles: vec![Role {
                name: "worker".into(),
                command: Vec::new(),
                slots: slots.into(),
                needs,
                wish: self.wish(),
                optional_slots: local_sgd::optional_slots(job),
                ..Role::default()
            }],
            launchers: self.launchers()?,
            env,
            secrets,
            params: job.params.clone(),
            matrix: serde_json::Map::new(),
            priority: job.priority.unwrap_or(0),
            retries: job.retries.unwrap_or(0),
            max_wait: job.max_wait.map(|period| period.0),
            max_run: job.max_run.map(|period| period.0),
            estimate: job.estimate.map(|period| period.0),
            grace: job.grace.map_or(DEFAULT_GRACE, |period| period.0),
            on,
            environment: self.environment()?,
            setup: job.setup.as_ref().map(|command| Setup {
                command: match command {
                    Command::Argv(argv) => command_line(argv),
                    Command::Shell(line) => line.clone(),
                },
                inputs: job.setup_inputs.0.iter().map(|path| path.0.clone()).collect(),
            }),
            data: job
                .data
                .iter()
                .map(|(path, data)| Ok::<_, Error>((path.0.clone(), self.data(data)?)))
                .try_collect()?,
            outputs: job.outputs.0.iter().map(|path| path.0.clone()).unique().collect(),
            ports: job.ports.0.iter().map(|port| port.0).collect(),
            local_sgd: local_sgd::of(job).map_err(|(key, why)| self.error(key, why))?,
            deadline: job.deadline.map(|period| period.0),
            ..JobSpec::default()
        })
    }

    fn needs(&self) -> Result<Needs> {
        let job = self.job;
        let vram_mib = job.vram.map_or(0, |memory| memory.0);
        let is_picky = job.gpu.is_some() || vram_mib > 0;
        let (gpus, gpu_share) = match job.gpus.unwrap_or(Gpus::Whole(is_picky.into())) {
            Gpus::Whole(count) => (count, WHOLE),
            Gpus::Share(share) => (1, share),
            Gpus::Auto => (1, WHOLE),
        };
        if job.gpu.as_ref().is_some_and(|model| !model.contains(char::is_alphanumeric)) {
            bail!(self.error("gpu", "a GPU model is a name, such as \"RTX 4090\""));
        }
        if job.gpu.as_ref().is_some_and(|model| model.parse::<u8>().is_ok()) {
            bail!(self.error("gpu", "`gpu` names a model; `gpus` is their number"));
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

    fn wish(&self) -> Wish {
        let job = self.job;
        Wish {
            clouds: job.cloud.0.iter().filter(|_| !self.mock).unique().cloned().collect(),
            spot: job.spot.unwrap_or(false),
            max_price: job.max_price.map(|price| price.0),
            disk_gb: job.disk.map(|disk| disk.gigabytes()),
            image: job.image.clone(),
            cuda: job.cuda.map(|version| version.0),
        }
    }

    fn launchers(&self) -> Result<Vec<PluginRef>> {
        let chosen = self.job.launcher.0.iter().map(|launcher| {
            let plugin =
                self.lookup.checked(&launcher.plugin, Kind::Launcher, launcher.settings.clone());
            plugin.map_err(|error| self.error("launcher", error))
        });
        [Ok(PluginRef::builtin(PLAIN_LAUNCHER))].into_iter().chain(chosen).collect()
    }

    fn environment(&self) -> Result<Environment> {
        Ok(match (&self.job.activate, &self.job.environment) {
            (Some(_), Some(_)) => {
                bail!(self.error("environment", "give either `activate` or `environment`"))
            }
            (Some(command), None) => Environment::Activate(command.clone()),
            (None, Some(list)) if list.0 == Path::new("none") => Environment::None,
            (None, Some(list)) if !self.project.folder.join(&list.0).is_file() => {
                bail!(self.error(
                    "environment",
                    format!("the package list {} does not exist", list.0.display())
                ))
            }
            (None, Some(list)) => Environment::File(list.0.clone()),
            (None, None) => Environment::Detect,
        })
    }

    fn data(&self, data: &Data) -> Result<DataSource> {
        Ok(match data {
            Data::Fetch(command) => DataSource::Fetch(command.clone()),
            Data::OnMachine(path) => DataSource::OnMachine(path.clone()),
            Data::Path(path) => {
                DataSource::Path(self.project.host_path(path).canonicalize().map_err(|error| {
                    self.error("data", format!("cannot read {}: {error}", path.display()))
                })?)
            }
        })
    }

    fn checkpoint(&self, point: &Point) -> Result<Option<Checkpoint>> {
        let job = self.job;
        let Some(ProjectPath(path)) = &job.checkpoint else {
            let key = match job.checkpoint_every {
                _ if !job.resume_args.0.is_empty() => "resume_args",
                Some(_) => "checkpoint_every",
                None => return Ok(None),
            };
            let remedy = "name the folder that the job saves to in `checkpoint`";
            bail!(self.error(key, format!("`{key}` means nothing without a checkpoint; {remedy}")))
        };
        let filled = point.fill(&path.to_string_lossy()).parse();
        let ProjectPath(path) = filled.map_err(|why| self.error("checkpoint", why))?;
        let overlaps = |data: &ProjectPath| data.0.starts_with(&path) || path.starts_with(&data.0);
        if path == Path::new(".") || job.data.keys().any(overlaps) {
            bail!(self.error(
                "checkpoint",
                "a checkpoint needs a path of its own, below the project's folder \
                 and apart from `data`"
            ));
        }
        let every = job.checkpoint_every.map_or(DEFAULT_CHECKPOINT_EVERY, |period| period.0);
        if every < Duration::from_millis(100) {
            bail!(self.error("checkpoint_every", "the least is \"100ms\""));
        }
        Ok(Some(Checkpoint { path, every }))
    }

    fn warn_of_unused_keys(&self, command: &Command) {
        let texts = match command {
            Command::Argv(argv) => argv.as_slice(),
            Command::Shell(line) => std::slice::from_ref(line),
        };
        for key in self.job.matrix.keys() {
            let placeholder = format!("{{{key}}}");
            if !texts
                .iter()
                .chain(self.job.env.values().map(|text| &text.0))
                .any(|text| text.contains(&placeholder))
            {
                warn(
                    self.error(
                        "matrix",
                        format!("{placeholder} is in neither the command nor `env`"),
                    ),
                );
            }
        }
    }
}

fn at_point(base: &JobSpec, command: &Command, point: &Point) -> JobSpec {
    let mut spec = JobSpec { name: point.name(&base.name), matrix: point.values(), ..base.clone() };
    spec.env.values_mut().for_each(|value| *value = point.fill(value));
    spec.outputs.iter_mut().for_each(|path| *path = point.fill(&path.to_string_lossy()).into());
    spec.roles[0].command = match command {
        Command::Argv(argv) => argv.iter().map(|word| point.fill(word)).collect(),
        Command::Shell(line) => vec!["sh".into(), "-c".into(), point.fill_shell(line)],
    };
    spec
}

fn resume_command(command: &Command, arguments: &[Text], point: &Point) -> Option<Vec<String>> {
    let more = arguments.iter().map(|word| point.fill(&word.0));
    (!arguments.is_empty()).then(|| match command {
        Command::Argv(argv) => argv.iter().map(|word| point.fill(word)).chain(more).collect(),
        Command::Shell(line) => {
            let line = format!("{} {}", point.fill_shell(line.trim_end()), command_line(more));
            vec!["sh".into(), "-c".into(), line]
        }
    })
}
