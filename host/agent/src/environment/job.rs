//! Puts a command in a job's folder and Python environment.
//!
//! Usually no shell is involved. If the user's own shell text has to run first, the command starts
//! as a shell, which hands over to [`run_after_activation`].

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use schedhost_protocol::{
    Failure,
    command::{Activation, Command, JobEnvironment, Place},
};
use serde::{Deserialize, Serialize};

use super::{
    base::{self, Environment},
    invocation::Invocation,
    programs,
};
use crate::{failure::Result, files::pattern, mode::Mode};

/// Each of these stands for the program whose name ends in 3, where only that one exists.
const ALIASES: [&str; 2] = ["python", "pip"];
/// The variables that pass through the activating shell begin with this, and are then removed.
const PASSED: &str = "SCHEDHOST_ACTIVATION_";
/// A variable with this prefix is set under the rest of its name after the activation.
const DELAYED: &str = "SCHEDHOST_ACTIVATION_SET_";
/// The file in which release 0.1.0 stored a member's environment.
const SCRIPT: &str = "prelude";
const FINISH_VARIABLE: &str = "SCHEDHOST_ACTIVATION_FINISH";

/// What is left to do once the environment has been activated and the variables have been set.
#[derive(Serialize, Deserialize)]
struct Finish {
    folder: String,
    /// `PATH` as it was before the activation.
    earlier_path: OsString,
    keeps_path: bool,
    python_path: Vec<String>,
    aliases: String,
}

/// Returns the file that holds a member's environment. It lies beside the member's folder, because
/// a container can write to everything within that.
pub fn description_path(member_folder: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(member_folder.file_name().unwrap_or_default());
    member_folder.with_file_name(name)
}

pub fn read_description(member_folder: &Path) -> Option<JobEnvironment> {
    serde_json::from_slice(&fs::read(description_path(member_folder)).ok()?).ok()
}

pub fn resolve(command: &Command, environment: Environment) -> Invocation {
    let argv = command.argv.iter().map(Into::into).collect();
    resolve_argv(argv, command, environment)
}

/// Works like [`resolve`], with `argv` in place of the command's own.
pub fn resolve_argv(
    argv: Vec<OsString>,
    command: &Command,
    environment: Environment,
) -> Invocation {
    let mut invocation = Invocation { argv, folder: base::home().into(), environment };
    match &command.place {
        Place::Home => {}
        Place::Folder(folder) => invocation.folder = folder.into(),
        Place::Job(job) => return enter(invocation, job, command),
        Place::Member(folder) => match read_description(folder.as_ref()) {
            Some(job) => return enter(invocation, &job, command),
            None => enter_by_script(&mut invocation, folder.as_ref()),
        },
    }
    set_variables(&mut invocation.environment, &command.variables);
    invocation
}

/// Runs `argv` in the environment that the activating shell has left.
pub fn run_after_activation(argv: Vec<OsString>) -> Result<i32> {
    let all = Environment::of_this_process();
    let finish = all.get(FINISH_VARIABLE).map(|json| serde_json::from_slice(json.as_bytes()));
    let Some(Ok::<Finish, _>(finish)) = finish else {
        return Err(Failure::new(format!(
            "the `activate` command must not unset {FINISH_VARIABLE}"
        )));
    };
    let is_passed = |(name, _): &(OsString, _)| name.as_bytes().starts_with(PASSED.as_bytes());
    let (passed, kept): (BTreeMap<_, _>, _) = all.0.into_iter().partition(is_passed);
    let delayed = passed.into_iter().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(DELAYED)?.to_owned(), value.into_string().ok()))
    });
    let mut environment = Environment(kept);
    finish.apply(&mut environment, &delayed.collect());
    Ok(Invocation { argv, folder: finish.folder.into(), environment }.exec())
}

fn enter(mut invocation: Invocation, job: &JobEnvironment, command: &Command) -> Invocation {
    invocation.folder = (&job.folder).into();
    let environment = &mut invocation.environment;
    let finish = Finish {
        folder: job.folder.clone(),
        earlier_path: environment.path().into(),
        keeps_path: command.keeps_path,
        python_path: job.python_path.clone(),
        aliases: job.aliases.clone(),
    };
    let own = job.variables.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
    let variables: BTreeMap<_, _> = own.chain(command.variables.clone()).collect();
    let needs_shell = activate(&job.activation, environment);
    if !needs_shell {
        finish.apply(environment, &variables);
        return invocation;
    }

    for (name, value) in variables {
        match value {
            Some(value) => environment.set(format!("{DELAYED}{name}"), value),
            None => _ = environment.remove(&name),
        }
    }
    environment.set(FINISH_VARIABLE, serde_json::to_string(&finish).unwrap_or_default());
    for name in ["conda", "micromamba"] {
        let program = programs::find_installed(name, environment).unwrap_or_default();
        environment.set(format!("{PASSED}{}", name.to_uppercase()), program);
    }
    // Activation scripts are often written for bash.
    let has_bash = programs::on_path("bash".as_ref(), environment, &invocation.folder).is_some();
    let shell: &[&str] = if has_bash { &["bash", "--norc"] } else { &["/bin/sh"] };
    let script = ["-c", include_str!("activate.sh"), "activate"];
    let shell = shell.iter().chain(&script).map(OsString::from);
    invocation.argv.splice(..0, shell.chain(Mode::Activated.argv()));
    invocation
}

/// Activates as much as needs no shell, and returns whether the rest needs one.
fn activate(activation: &Activation, environment: &mut Environment) -> bool {
    let (folder, variable) = match activation {
        Activation::None => return false,
        Activation::Command(command) => {
            environment.set(format!("{PASSED}COMMAND"), command);
            return true;
        }
        Activation::Virtualenv(folder) => (folder, "VIRTUAL_ENV"),
        Activation::Conda(folder) => (folder, "CONDA_PREFIX"),
    };
    prepend_to_path(environment, format!("{folder}/bin:").into());
    environment.set(variable, folder);
    environment.remove("PYTHONHOME");
    // uv compiles no modules, so without a bytecode cache every job would compile them.
    environment.remove("PYTHONDONTWRITEBYTECODE");
    let is_conda = matches!(activation, Activation::Conda(_));
    is_conda && !pattern::expand(folder.as_ref(), "etc/conda/activate.d/*.sh").is_empty()
}

/// Fails if a member's environment is lost. A job must not run without its folder and its devices.
pub fn require_description(member_folder: &Path) -> Result {
    let is_described = fs::metadata(description_path(member_folder)).is_ok_and(|it| it.len() > 0);
    if is_described || member_folder.join(SCRIPT).is_file() {
        return Ok(());
    }
    Err(Failure::new("its environment was lost on the machine, as after a power cut; run it again"))
}

/// Enters a member that release 0.1.0 prepared, whose environment is stored as shell text.
fn enter_by_script(invocation: &mut Invocation, member_folder: &Path) {
    let [script, enter] = [SCRIPT, "enter"].map(|name| member_folder.join(name));
    if !script.is_file() {
        return;
    }
    let prefix: Vec<OsString> = if enter.is_file() {
        vec!["sh".into(), enter.into()]
    } else {
        vec!["sh".into(), "-c".into(), r#". "$0"; exec "$@""#.into(), script.into()]
    };
    invocation.argv.splice(..0, prefix);
}

impl Finish {
    fn apply(&self, environment: &mut Environment, variables: &BTreeMap<String, Option<String>>) {
        let activated = [environment.path().as_bytes(), b":"].concat();
        let earlier = [self.earlier_path.as_bytes(), b":"].concat();
        let added = activated.strip_suffix(earlier.as_slice()).unwrap_or(&activated);
        set_variables(environment, variables);
        for folder in &self.python_path {
            environment.append_to_list("PYTHONPATH", folder);
        }
        if self.keeps_path {
            return;
        }
        // The environment stays first on `PATH`, even if the job sets its own.
        if ![environment.path().as_bytes(), b":"].concat().starts_with(added) {
            prepend_to_path(environment, std::ffi::OsStr::from_bytes(added).into());
        }
        for name in ALIASES {
            let folder = Path::new(&self.folder);
            let has = |name: &str| programs::on_path(name.as_ref(), environment, folder).is_some();
            if !has(name) && has(&format!("{name}3")) {
                environment.append_to_list("PATH", format!("{}/{name}", self.aliases));
            }
        }
    }
}

fn set_variables(environment: &mut Environment, variables: &BTreeMap<String, Option<String>>) {
    for (name, value) in variables {
        match value {
            Some(value) => environment.set(name, value),
            None => _ = environment.remove(name),
        }
    }
}

/// Puts `folders`, which must end with a colon, in front of `PATH`.
fn prepend_to_path(environment: &mut Environment, mut folders: OsString) {
    folders.push(environment.path());
    environment.set("PATH", folders);
}
