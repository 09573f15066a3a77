//! Chooses the commands that install a recipe.

use std::path::Path;

use itertools::Itertools;
use schedhost_protocol::{
    command::{Command, Place, Task},
    files::FileOperation,
};

use super::recipe::{Format, Recipe, is_python_version};
use crate::{Error, Variables};

/// Jobs expect the tools that `python3 -m venv` provides. setuptools 81 dropped `pkg_resources`.
const SEED_PACKAGES: [&str; 2] = ["pip", r#"setuptools<81; python_version<"3.12""#];
const PIP_OPTIONS: [&str; 2] = ["--disable-pip-version-check", "--no-input"];
/// Writes a `.pth` file that makes the packages of the machine's `python3` visible.
const EXTEND_MACHINE: &str = r#"import pathlib, subprocess, sysconfig
printer = """import sys
for path in sys.path:
    if path.endswith("-packages"): print(f"import site; site.addsitedir({path!r})")"""
lines = subprocess.check_output(["python3", "-c", printer])
pathlib.Path(sysconfig.get_path("purelib"), "zz-machine.pth").write_bytes(lines)"#;
const CHECK_VERSION: &str = "import platform, sys
sys.exit(not f'{platform.python_version()}.'.startswith(f'{sys.argv[1]}.'))";

pub(crate) enum Installer {
    Uv {
        program: String,
        cache: String,
        options: Vec<String>,
    },
    Pip,
    /// The path of conda, mamba or micromamba, if the machine has one.
    Conda(Option<String>),
}

impl Installer {
    /// Installs uv in `folder`, for a machine that has none.
    pub fn get_uv(folder: &str, variables: &Variables) -> Task {
        let run = |command: Command| Task::Run(command.with_all(variables));
        let pip = |argv: &[&str]| {
            Command::new(argv.iter().copied()).arguments(["install", "-q"]).arguments(PIP_OPTIONS)
        };
        run(pip(&["python3", "-m", "pip"]).arguments(["--target", folder, "uv"])).or(Task::All(
            vec![
                run(Command::new(["python3", "-m", "venv", folder])),
                run(pip(&[&format!("{folder}/bin/pip")]).arguments(["uv"])),
            ],
        ))
    }

    /// Returns whether the output of `uv --version` names a version with every option used here.
    pub fn is_recent_uv(version: &str) -> bool {
        let numbers = version.split([' ', '.']).filter_map(|part| part.parse::<u32>().ok());
        numbers.take(2).collect_tuple().is_some_and(|version: (_, _)| version >= (0, 8))
    }
}

/// The installation of one recipe into one environment.
pub(crate) struct Installation<'a> {
    pub installer: &'a Installer,
    pub recipe: &'a Recipe,
    /// The copy of the project in which the commands run.
    pub project: String,
    pub environment: String,
    pub variables: Variables,
}

impl Installation<'_> {
    /// Creates the environment and installs the list. A lock file's own tool is installed in
    /// `tool`. `extends_machine` says whether an overlay gets the machine's own Python, and so can
    /// use its packages.
    pub fn install(&self, tool: &str, extends_machine: bool) -> Result<Task, Error> {
        let recipe = self.recipe;
        let list = relative(&recipe.list);
        let folder = relative(recipe.folder());
        let packages = match (&recipe.format, self.installer) {
            (Format::Conda, _) => return Ok(self.create_with_conda(&list)),
            (Format::UvLock, Installer::Uv { program, .. }) => {
                Task::Run(self.uv_sync(program).arguments(["--no-install-workspace"]))
            }
            (Format::UvLock, _) | (Format::Pylock, Installer::Pip) => {
                return Err(Error::on_machine(format!(
                    "{} needs uv, which could not be installed; install it on the machine",
                    recipe.list.display()
                )));
            }
            (Format::PoetryLock { groups }, _) => {
                let groups = groups.iter().map(|group| format!("--with={group}")).collect();
                self.export(tool, &["poetry", "poetry-plugin-export"], groups)
            }
            (Format::PdmLock, _) => self.export(tool, &["pdm"], Vec::new()),
            (Format::Pipfile { is_locked, requirements }, _) => {
                // Without `--deploy`, pipenv replaces a lock that is out of date and says nothing.
                let pipenv = self
                    .command([&format!("{tool}/bin/pipenv"), "install"])
                    .arguments(is_locked.then_some("--deploy"))
                    .with("VIRTUAL_ENV", &self.environment)
                    .with("PIPENV_PIPFILE", &format!("{folder}/Pipfile"));
                let more = requirements.iter().map(|file| self.add(["-r", &relative(file)]));
                let commands = [pipenv].into_iter().chain(more).map(Task::Run);
                Task::All([self.get_tool(tool, &["pipenv"])].into_iter().chain(commands).collect())
            }
            (Format::Pyproject { listed: Some(listed) }, Installer::Pip) => {
                Task::Run(self.add(["--"]).arguments(listed))
            }
            (Format::Pyproject { listed: None }, Installer::Pip) => Task::Run(self.add([&folder])),
            (Format::Pyproject { .. }, _) => {
                Task::Run(self.add(["-r", "pyproject.toml"]).at(self.beside_list()))
            }
            (Format::Requirements | Format::Pylock, _) => Task::Run(self.add(["-r", &list])),
            (Format::Overlay, _) if extends_machine => {
                Task::Run(self.command([&self.python(), "-c", EXTEND_MACHINE]))
            }
            (Format::Overlay, _) => Task::NOTHING,
        };
        Ok(Task::All(vec![self.remove_environment(), self.create(), packages]))
    }

    /// Installs the project's own packages from `project`, over those from the copy that the
    /// environment was built in. They are editable where the list allows, so that a job imports them
    /// from its own folder.
    pub fn install_own_packages(&self) -> Task {
        let recipe = self.recipe;
        let arguments = |path: &Path, is_editable: bool| {
            is_editable.then(|| "-e".to_owned()).into_iter().chain([relative(path)])
        };
        let unlisted = recipe.unlisted_package.iter().flat_map(|path| arguments(path, true));
        let packages = recipe.local_packages.iter();
        let listed = packages.flat_map(|local| arguments(&local.path, local.is_editable));
        Task::Run(match (&recipe.format, self.installer) {
            (Format::UvLock, Installer::Uv { program, .. }) => self.uv_sync(program),
            (Format::Requirements, _) | (Format::Pyproject { .. }, Installer::Uv { .. }) => {
                self.add(["-r", &relative(&recipe.list)]).arguments(unlisted)
            }
            (Format::Overlay, _) => self.add(unlisted),
            _ => self.add(["--no-deps"]).arguments(listed).arguments(unlisted),
        })
    }

    fn remove_environment(&self) -> Task {
        Task::Edit(FileOperation::Remove((&self.environment).into()))
    }

    fn create_with_conda(&self, list: &str) -> Task {
        let Installer::Conda(Some(program)) = self.installer else {
            return Task::Fail(
                "cannot find micromamba mamba conda on this machine; install it, or set \
                 `environment` or `activate`"
                    .into(),
            );
        };
        let create =
            self.command([program, "env", "create", "-q", "-p", &self.environment, "-f", list]);
        let create = create.with("CONDA_ALWAYS_YES", "true").with("MAMBA_ALWAYS_YES", "true");
        Task::All(vec![self.remove_environment(), Task::Run(create)])
    }

    fn create(&self) -> Task {
        let pin = self.recipe.pinned_python.as_deref();
        let required = self.recipe.required_python.as_deref();
        let python = self.python();
        let venv = |python: &[&str]| {
            Task::Run(self.command(python.iter().copied()).arguments([
                "-m",
                "venv",
                &self.environment,
            ]))
        };
        let create = match (self.installer, pin) {
            // pyenv also takes the name of one of its own environments there.
            (_, Some(name)) if !is_python_version(name) => venv(&["pyenv", "exec", "python"]),
            (Installer::Uv { program, .. }, _) => Task::All(vec![
                self.uv_venv(program, pin.or(required).unwrap_or("python3"), &self.environment),
                Task::FirstOf(vec![
                    Task::RunQuietly(self.add(["-q"]).arguments(SEED_PACKAGES)),
                    Task::RunQuietly(self.command([&python, "-m", "ensurepip"])),
                    Task::NOTHING,
                ]),
            ]),
            (_, Some(version)) => Task::All(vec![
                venv(&[&format!("python{}", version.split('.').take(2).join("."))]),
                Task::Run(self.command([&python, "-c", CHECK_VERSION, version])),
            ]),
            (_, None) => venv(&["python3"]),
        };
        create.or(Task::Fail(match pin {
            Some(pin) => format!(
                "Python {pin}, which .python-version asks for, is not available; \
                 install it on the machine, or change that file"
            ),
            None => format!(
                "cannot make a Python environment; install Python {} with its venv module \
                 (python3-venv on Debian)",
                required.unwrap_or("3")
            ),
        }))
    }

    /// Has the lock file's own tool export it as a requirements file, which is then installed as it
    /// is. The tool is the first of `packages`.
    fn export(&self, tool: &str, packages: &[&str], options: Vec<String>) -> Task {
        let locked = format!("{tool}/locked.txt");
        let export = self
            .command([&format!("{tool}/bin/{}", packages[0]), "export", "--without-hashes"])
            .arguments(options)
            .arguments(["-o", &locked])
            .with("VIRTUAL_ENV", &self.environment)
            .with("PDM_CHECK_UPDATE", "false");
        let add = self.add(["--no-deps", "-r", &locked]).with("PROJECT_ROOT", &self.list_folder());
        let [export, add] = [export, add].map(|command| Task::Run(command.at(self.beside_list())));
        Task::All(vec![self.get_tool(tool, packages), export, add])
    }

    /// Installs programs in an environment of their own.
    fn get_tool(&self, tool: &str, packages: &[&str]) -> Task {
        let create = match self.installer {
            Installer::Uv { program, .. } => self.uv_venv(program, &self.python(), tool),
            _ => Task::Run(self.command([&self.python(), "-m", "venv", tool])),
        };
        let add = self.add_to(tool).arguments(["-q"]).arguments(packages.iter().copied());
        Task::All(vec![create, Task::Run(add.without("UV_CONSTRAINT"))])
    }

    fn add(&self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Command {
        self.add_to(&self.environment).arguments(arguments)
    }

    /// Returns the start of a command that installs packages.
    fn add_to(&self, environment: &str) -> Command {
        let python = format!("{environment}/bin/python");
        match self.installer {
            Installer::Uv { program, options, .. } => self
                .command([program, "pip", "install", "--python", &python])
                .arguments(options.iter().chain(&self.recipe.requirements.uv_options)),
            _ => self.command([&python, "-m", "pip", "install"]).arguments(PIP_OPTIONS),
        }
    }

    fn uv_venv(&self, uv: &str, python: &str, folder: &str) -> Task {
        Task::Run(self.command([uv, "venv", "-q", "--no-project", "--python", python, folder]))
    }

    /// `--inexact` keeps pip, so that `pip install` in a job does not reach the machine's own Python.
    fn uv_sync(&self, uv: &str) -> Command {
        self.command([uv, "sync", "--frozen", "--inexact", "--python", &self.python()])
            .arguments(["--project", &relative(self.recipe.folder())])
            .with("UV_PROJECT_ENVIRONMENT", &self.environment)
    }

    fn command<'a>(&self, argv: impl IntoIterator<Item = &'a str>) -> Command {
        let command = Command::new(argv).at(Place::Folder(self.project.clone()));
        let command = command.with_all(&self.variables);
        match self.installer {
            Installer::Uv { cache, .. } => command.with("UV_CACHE_DIR", cache),
            _ => command,
        }
    }

    fn python(&self) -> String {
        format!("{}/bin/python", self.environment)
    }

    fn list_folder(&self) -> String {
        let folder = Path::new(&self.project).join(self.recipe.folder());
        folder.components().as_path().display().to_string()
    }

    fn beside_list(&self) -> Place {
        Place::Folder(self.list_folder())
    }
}

/// Returns a project path in a form that no installer takes for an option or a package's name.
fn relative(path: &Path) -> String {
    Path::new(".").join(path).display().to_string()
}
