//! Runs an adapter's declared commands.

use std::{
    env,
    ffi::OsString,
    fs, io,
    io::Write,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::{self, Path, PathBuf},
    process::{self, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use schedhost_core::{
    Fault, LABEL_PREFIX,
    access::{Command, Pairs},
    format_duration,
};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::Mutex,
    time::{Instant, timeout_at},
};

use crate::{Grant, Variables, template, variable};

const MAX_OUTPUT_BYTES: u64 = 8 << 20;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// The values of the placeholders that the host fills in, rather than the adapter.
#[derive(Clone, Debug)]
pub struct HostPlaceholders {
    /// The value of `{project}`, which must be a valid label.
    pub project: String,
    /// The value of `{files}`. The folder is created when a command needs it.
    pub files: PathBuf,
    /// The value of `{folder}`, which is the user's project folder.
    pub folder: PathBuf,
}

pub struct CommandRunner {
    pub places: HostPlaceholders,
    /// The declared commands. Each has a lock, so that only one run of it is active at a time.
    commands: Vec<(Command, Mutex<()>)>,
    files: Pairs,
}

impl CommandRunner {
    pub fn new(grant: &Grant, places: HostPlaceholders) -> Self {
        let commands = grant.commands.iter().map(|command| (command.clone(), Mutex::new(())));
        Self { places, commands: commands.collect(), files: grant.files.clone() }
    }

    /// Runs a declared command, and returns its exit code, stdout and stderr. The program gets the
    /// variables in `environment`, and inherits none from this process.
    pub fn run(
        &self,
        name: &str,
        values: &Pairs,
        environment: &Variables,
        timeout: Duration,
    ) -> Result<(i32, Vec<u8>, Vec<u8>), Fault> {
        let (command, run_lock) = (self.commands.iter().find(|(command, _)| command.name == name))
            .ok_or_else(|| Fault::Invalid(format!("the adapter declared no command {name:?}")))?;
        let process = self.prepare(command, values, environment)?;
        let program = &command.argv[0];
        let cannot_start = |error| Fault::Busy(format!("cannot start {program}: {error}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(cannot_start)?.block_on(async {
            let deadline = Instant::now() + timeout;
            let _guard = (timeout_at(deadline, run_lock.lock()).await)
                .map_err(|_| Fault::Busy(format!("an earlier {program} is still running")))?;
            let mut child = tokio::process::Command::from(process)
                .process_group(0)
                .spawn()
                .map_err(cannot_start)?;
            let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
            let stdout = read_pipe(child.stdout.take());
            let stderr = read_pipe(child.stderr.take());
            let finish = async {
                let (stdout, stderr) = tokio::try_join!(stdout, stderr)?;
                io::Result::Ok((exit_code(child.wait().await?), stdout, stderr))
            };
            let why = match timeout_at(deadline, finish).await {
                Ok(Ok(output)) => return Ok(output),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("it timed out after {}", format_duration(timeout)),
            };
            // The child has not been reaped yet, so no other process can have its id.
            if let Some(group) = group {
                _ = kill_process_group(group, Signal::KILL);
            }
            _ = child.wait().await;
            Err(Fault::Unknown(format!("{program} was stopped: {why}")))
        })
    }

    fn prepare(
        &self,
        Command { name, argv, env }: &Command,
        values: &Pairs,
        environment: &Variables,
    ) -> Result<process::Command, Fault> {
        let misuse_error =
            |why| Fault::Invalid(format!("the adapter misused its command {name:?}: {why}"));
        let words = || argv.iter().chain(env.iter().map(|(_, value)| value));
        let has_placeholder =
            |name: &str| words().flat_map(|word| template::placeholders(word)).any(|n| n == name);
        for (name, value) in values {
            if self.host_value(name).is_some() || !has_placeholder(name) {
                return Err(misuse_error(format!("{name:?} is not a placeholder for it to fill")));
            }
            check_value(name, value).map_err(misuse_error)?;
        }
        if has_placeholder("project") {
            check_value("label", &self.places.project).map_err(misuse_error)?;
        }
        let value_of = |name: &str| {
            let given = || values.iter().find(|(given, _)| given == name).map(|(_, v)| v.into());
            self.host_value(name).or_else(given).ok_or_else(|| format!("{{{name}}} has no value"))
        };
        let fill = |word: &String| template::fill(word, value_of).map_err(misuse_error);

        let mut process = process::Command::new(self.find_program(&argv[0], environment)?);
        process.env_clear().envs(environment);
        for word in &argv[1..] {
            process.arg(fill(word)?);
        }
        for (name, value) in env {
            process.env(name, fill(value)?);
        }
        if has_placeholder("files") {
            self.write_files().map_err(|error| {
                Fault::Denied(format!("cannot write in {}: {error}", self.places.files.display()))
            })?;
        }
        // Falling back to `/` lets machines be released after their project's folder is deleted.
        let folder = Some(self.places.folder.as_path()).filter(|folder| folder.is_dir());
        process.current_dir(folder.unwrap_or(Path::new("/")));
        process.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(process)
    }

    fn host_value(&self, name: &str) -> Option<OsString> {
        let absolute =
            |path: &PathBuf| path::absolute(path).unwrap_or_else(|_| path.clone()).into();
        match name {
            "project" => Some(self.places.project.clone().into()),
            "files" => Some(absolute(&self.places.files)),
            "folder" => Some(absolute(&self.places.folder)),
            _ => None,
        }
    }

    fn find_program(&self, program: &str, environment: &Variables) -> Result<PathBuf, Fault> {
        let candidates: Vec<_> = if program.contains('/') {
            path::absolute(self.places.folder.join(program)).into_iter().collect()
        } else {
            let folders = env::split_paths(variable(environment, "PATH").unwrap_or_default());
            folders
                .filter(|folder| folder.is_absolute())
                .map(|folder| folder.join(program))
                .collect()
        };
        let is_program = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        candidates.into_iter().find(is_program).ok_or_else(|| {
            Fault::Denied(format!(
                "cannot find the program {program}; install it, or add it to PATH"
            ))
        })
    }

    /// Writes the adapter's files. Each is replaced atomically, because another command may be
    /// reading it.
    fn write_files(&self) -> io::Result<()> {
        let folder = &self.places.files;
        fs::create_dir_all(folder)?;
        for (name, text) in &self.files {
            let path = folder.join(name);
            if !fs::read(&path).is_ok_and(|present| present == text.as_bytes()) {
                let mut file = NamedTempFile::new_in(folder.parent().unwrap_or(folder))?;
                file.write_all(text.as_bytes())?;
                file.persist(path)?;
            }
        }
        Ok(())
    }
}

fn check_value(name: &str, value: &str) -> Result<(), String> {
    let is_label = || {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        value.starts_with(LABEL_PREFIX) && value.chars().all(is_plain)
    };
    if value.len() > MAX_VALUE_BYTES {
        Err(format!("{{{name}}} is longer than {} KiB", MAX_VALUE_BYTES >> 10))
    } else if value.contains(char::is_control) {
        Err(format!("{{{name}}} has a control character"))
    } else if name == "label" && !is_label() {
        Err(format!("{value:?} is not a plain name that begins with {LABEL_PREFIX}"))
    } else {
        Ok(())
    }
}

async fn read_pipe(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        let length = pipe.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes).await?;
        if length as u64 > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!(
                "it printed over {} MiB",
                MAX_OUTPUT_BYTES >> 20
            )));
        }
    }
    Ok(bytes)
}

/// Returns the exit code as a shell reports it, which is 128 plus the signal for a killed process.
fn exit_code(status: process::ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default())
}
