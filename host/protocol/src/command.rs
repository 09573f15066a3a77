//! Describes commands and the environments that they run in.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::files::FileOperation;

pub type Variables = BTreeMap<String, String>;

/// The variables from which a command's environment starts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BaseEnvironment {
    /// These replace the login's variables. The machine's environment file overrides them too.
    pub inherited: Option<Arc<Variables>>,
    /// These override the environment file. They may be secrets, so no file ever holds them.
    pub variables: Variables,
}

/// What puts a command in a job's folder and Python environment.
///
/// The agent stores this as JSON, and a later release's agent may read it. So fields keep their
/// names, and new ones need defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JobEnvironment {
    pub folder: String,
    pub activation: Activation,
    /// These are set after the activation.
    pub variables: Variables,
    /// The folders that are added to the end of `PYTHONPATH`.
    pub python_path: Vec<String>,
    /// The folder with the stand-ins for `python` and `pip`, each in a folder of its own name.
    pub aliases: String,
    pub secret_names: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[default]
    None,
    /// The user's shell command.
    Command(String),
    /// The folder of a virtual environment.
    Virtualenv(String),
    /// The folder of a conda environment.
    Conda(String),
}

/// Where a command runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Place {
    #[default]
    Home,
    Folder(String),
    Job(Box<JobEnvironment>),
    /// The environment that was stored for the member with this folder, or the home folder if the
    /// member's is gone.
    Member(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub place: Place,
    /// These override all other variables, and those without a value are removed.
    pub variables: BTreeMap<String, Option<String>>,
    /// Whether the job's `PATH` is left exactly as it was given, as a container needs.
    pub keeps_path: bool,
}

impl Command {
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    #[must_use]
    pub fn arguments(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.argv.extend(arguments.into_iter().map(Into::into));
        self
    }

    #[must_use]
    pub fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.to_owned(), Some(value.to_owned()));
        self
    }

    #[must_use]
    pub fn with_all(self, variables: &Variables) -> Self {
        variables.iter().fold(self, |command, (name, value)| command.with(name, value))
    }

    #[must_use]
    pub fn without(mut self, name: &str) -> Self {
        self.variables.insert(name.to_owned(), None);
        self
    }
}

/// Work of several steps that runs as one process, such as installing packages.
#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Run(Command),
    /// Runs a command and discards its output.
    RunQuietly(Command),
    Edit(FileOperation),
    /// Runs these in order, until one fails.
    All(Vec<Task>),
    /// Runs these in order, until one succeeds. The last one's exit code counts.
    FirstOf(Vec<Task>),
    /// Fails if this folder is empty.
    RequireFiles(String),
    /// Prints an error, and fails with code 1.
    Fail(String),
    Exit(i32),
}

impl Task {
    pub const NOTHING: Self = Self::All(Vec::new());

    #[must_use]
    pub fn or(self, alternative: Self) -> Self {
        Self::FirstOf(vec![self, alternative])
    }
}

/// Runs a command to its end. It belongs to no member, so no stop ends it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub base: BaseEnvironment,
    pub command: Command,
    /// The command is killed after this long.
    pub timeout: Duration,
    /// The command's stdout is closed after this many bytes.
    pub max_output_bytes: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Output {
    /// The exit code as a shell reports it.
    pub code: i32,
    pub has_timed_out: bool,
    #[serde(with = "serde_bytes")]
    pub stdout: Vec<u8>,
    /// The end of the command's stderr.
    #[serde(with = "serde_bytes")]
    pub stderr: Vec<u8>,
}

impl Output {
    /// The exit code for a program that does not exist.
    pub const NOT_FOUND: i32 = 127;
}

/// Returns the path of the first of these programs that the machine has. uv and the conda family
/// are also looked for where their installers put them.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindProgram {
    pub base: BaseEnvironment,
    pub names: Vec<String>,
}

/// Reads what decides which packages an installer chooses.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadInstallerSettings {
    pub base: BaseEnvironment,
    /// The project's folder, in which pyenv looks for its version.
    pub folder: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InstallerSettings {
    /// The path of `python3`, and what `python3 -V` prints.
    pub python_path: String,
    pub python_version: String,
    pub variables: Variables,
    pub uv_config: String,
    pub conda_config: String,
    /// pip's files, from the weakest to the strongest.
    pub pip_configs: Vec<String>,
}
