//! Reads a project's settings from `schedhost.toml`, or converts those of labml_remote.

use std::{collections::BTreeMap, env, path::Path};

use anyhow::{Context, Result, bail, ensure};
use schedhost_compat::{labml, read_with_limit};
use schedhost_spec::{
    config::{
        self, Config, Machine, Source,
        values::{Text, Variable},
    },
    draft::JobDefaults,
};

const MAX_CONFIG_BYTES: u64 = 4 << 20;

/// Which file a project's settings came from.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ConfigFormat {
    #[default]
    None,
    Schedhost,
    Labml,
}

/// A project's settings, in one form whichever file they came from.
#[derive(Default)]
pub struct Settings {
    pub format: ConfigFormat,
    pub config: Config,
    pub source: Source,
    pub job_defaults: JobDefaults,
    /// Lines of a `.gitignore`, for further files that are not sent.
    pub exclude: Vec<String>,
    /// The SSH passwords, by machine.
    pub passwords: BTreeMap<String, String>,
}

impl Settings {
    pub fn load(folder: &Path) -> Result<Self> {
        let file = folder.join(config::FILE);
        if file.symlink_metadata().is_ok() {
            let here = env::current_dir().unwrap_or_default();
            return Self::read(file.strip_prefix(here).unwrap_or(&file));
        }
        match labml::load(folder)? {
            Some(project) => Self::from_labml(project),
            None => Ok(Self::default()),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let bytes = read_with_limit(path, MAX_CONFIG_BYTES)
            .with_context(|| format!("cannot read {name}"))?;
        let Some(bytes) = bytes else {
            let remedy = "move long commands and data to files of their own";
            bail!("{name} is over the limit of {} MiB; {remedy}", MAX_CONFIG_BYTES >> 20);
        };
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_damaged, "{name} is not UTF-8 text; save it as UTF-8");
        let source = Source::new(name, &text);
        let config = source.parse()?;
        let passwords = config.machines.iter().filter_map(|(name, machine)| {
            let password = env::var(&machine.password_env.as_ref()?.0).ok()?;
            Some((name.clone(), password))
        });
        let passwords = passwords.collect();
        Ok(Self { format: ConfigFormat::Schedhost, config, source, passwords, ..Self::default() })
    }

    fn from_labml(project: labml::Project) -> Result<Self> {
        let file = labml::CONFIGS_FILE;
        ensure!(!project.servers.is_empty(), "{file} lists no servers; add one under `servers`");
        let mut config = Config::default();
        let mut passwords = BTreeMap::new();
        for server in project.servers {
            let ssh = Some(server.destination());
            let machine = Machine { ssh, key: server.private_key, ..Machine::default() };
            passwords.extend(server.password.map(|password| (server.name.clone(), password)));
            config.machines.insert(server.name, machine);
        }
        let variable = |(name, value): (&str, &str)| (Variable(name.into()), Text(value.into()));
        let job_defaults = JobDefaults {
            env: labml::JOB_ENVIRONMENT.map(variable).into(),
            // In labml_remote, the order of the servers gives the node ranks.
            on: config.machines.keys().cloned().collect(),
            sees_all_gpus: true,
            gpu_sharers: None,
        };
        Ok(Self {
            format: ConfigFormat::Labml,
            config,
            source: Source::new(file.into(), ""),
            job_defaults,
            exclude: project.exclude,
            passwords,
        })
    }
}
