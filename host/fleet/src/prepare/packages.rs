//! A job's Python environment: where it comes from, and building it once a machine.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use schedhost_core::Environment;

use super::{Preparer, digest};
use crate::{
    Error,
    quote::{command_line, exports, sh},
    session::Lane,
};

/// In the order in which they are looked for.
const LISTS: [&str; 6] = [
    "uv.lock",
    "Pipfile",
    "requirements.txt",
    "environment.yml",
    "environment.yaml",
    "pyproject.toml",
];
const MAX_INCLUDES: usize = 100;
const VENV: &str = r#"python3 -m venv "$env" || {
    echo 'error: cannot make a Python environment; install python3 with its venv module (python3-venv on Debian)' >&2
    exit 1
}"#;
const PIP: &str = r#""$env/bin/python" -m pip install --disable-pip-version-check --no-input"#;
pub(super) const FIND_CONDA: &str = include_str!("../../sh/find-conda.sh");

/// Gives a project file's bytes, if it exists.
type Read<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>, Error>;

pub enum Packages {
    /// Whatever the machine has.
    Ambient,
    Activate(String),
    Install(Recipe),
}

/// How to build an environment.
#[derive(Default)]
pub struct Recipe {
    list: PathBuf,
    /// Shell text that fills the folder `$env`, from the project's folder.
    script: String,
    /// The project paths that the result depends on.
    inputs: Vec<PathBuf>,
    pub(super) is_conda: bool,
    /// The project's own packages. They are imported from the job's copy, so that editing them
    /// neither changes a running job nor rebuilds the environment.
    pub(super) own_packages: Vec<PathBuf>,
    /// Whether the result points into the folder that it was built from.
    is_editable: bool,
}

impl Packages {
    /// `machine` is the machine's `activate` command, which a job's own choice outranks.
    pub fn choose(
        environment: &Environment,
        machine: Option<&str>,
        read: Read,
    ) -> Result<Self, Error> {
        let recipe = match (environment, machine) {
            (Environment::None, _) => None,
            (Environment::Activate(command), _) => return Ok(Self::Activate(command.clone())),
            (Environment::Detect, Some(command)) => return Ok(Self::Activate(command.to_owned())),
            (Environment::Detect, None) => LISTS
                .iter()
                .find_map(|list| Recipe::read(list.as_ref(), read).transpose())
                .transpose()?,
            (Environment::File(list), _) => Some(Recipe::read(list, read)?.ok_or_else(|| {
                Error::new(format!(
                    "the environment {} is not among the project's files, or lists nothing",
                    list.display()
                ))
            })?),
        };
        Ok(recipe.map_or(Self::Ambient, Self::Install))
    }
}

impl fmt::Display for Packages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ambient => f.write_str("whatever the machine has"),
            Self::Activate(command) => write!(f, "activated by `{command}`"),
            Self::Install(recipe) => write!(f, "installed from {}", recipe.list.display()),
        }
    }
}

impl Recipe {
    fn read(list: &Path, read: Read) -> Result<Option<Self>, Error> {
        let Some(bytes) = read(list)? else { return Ok(None) };
        let folder = list.parent().unwrap_or(Path::new(""));
        let (name, beside) = (list.display(), |name| folder.join(name));
        let mut recipe =
            Self { list: list.to_owned(), inputs: vec![list.to_owned()], ..Self::default() };
        match list.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
            "uv.lock" => {
                recipe.inputs.extend(["pyproject.toml", ".python-version", "uv.toml"].map(beside));
                recipe.own_packages.push(folder.to_owned());
                recipe.script = format!(
                    r#"PATH=$PATH:$HOME/.local/bin:$env.uv/bin
                    command -v uv >/dev/null || (env=$env.uv; {VENV}; {PIP} uv)
                    UV_PROJECT_ENVIRONMENT=$env uv sync --frozen --no-install-project --no-editable {}"#,
                    sh!("--project ./{}", folder.display())
                );
            }
            "Pipfile" => {
                recipe.inputs.push(beside("Pipfile.lock"));
                recipe.script = format!(
                    r#"{VENV}; (env=$env.pipenv; {VENV}; {PIP} pipenv)
                    VIRTUAL_ENV=$env PIPENV_PIPFILE={} "$env.pipenv/bin/pipenv" install"#,
                    sh!("{}", name)
                );
                if read(&beside("requirements.txt"))?.is_some() {
                    recipe.script +=
                        &format!("\n{PIP} {}", sh!("-r {}", beside("requirements.txt").display()));
                    recipe.follow_requirements(&beside("requirements.txt"), read)?;
                }
            }
            "pyproject.toml" => {
                let project: toml::Table = toml::from_slice(&bytes).map_err(|error| {
                    Error::new(format!("{name} is not valid TOML: {}", error.message()))
                })?;
                let table = |path: &[&str]| {
                    path.iter().skip(1).fold(project.get(path[0]), |t, key| t?.get(key))
                };
                let listed = table(&["project", "dependencies"]).and_then(toml::Value::as_array);
                let arguments = match listed {
                    Some(listed) if listed.is_empty() => return Ok(None),
                    Some(listed) => format!(
                        "-- {}",
                        command_line(listed.iter().filter_map(toml::Value::as_str))
                    ),
                    None if table(&["project", "dynamic"])
                        .or(table(&["tool", "poetry"]))
                        .is_some() =>
                    {
                        sh!("./{}", folder.display())
                    }
                    // It only configures tools.
                    None => return Ok(None),
                };
                recipe.own_packages.push(folder.to_owned());
                recipe.script = format!("{VENV}; {PIP} {arguments}");
            }
            file if file.ends_with(".yml") || file.ends_with(".yaml") => {
                recipe.is_conda = true;
                recipe.script = format!(
                    r#"{FIND_CONDA}CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
                    "$(find_conda micromamba mamba conda)" env create -q -p "$env" {}"#,
                    sh!("-f {}", name)
                );
            }
            _ => {
                recipe.script = format!("{VENV}; {PIP} {}", sh!("-r {}", name));
                recipe.follow_requirements(list, read)?;
            }
        }
        Ok(Some(recipe))
    }

    /// Adds a requirements file to the inputs, with the files and local packages that it names.
    fn follow_requirements(&mut self, list: &Path, read: Read) -> Result<(), Error> {
        let mut lists = vec![list.to_owned()];
        for _ in 0..MAX_INCLUDES {
            let Some(list) = lists.pop() else { break };
            let bytes = read(&list)?.unwrap_or_default();
            for line in encoding_rs::UTF_8.decode(&bytes).0.lines() {
                let line = line.split(" #").next().unwrap_or_default().trim();
                let option = |names: &[&str]| {
                    names
                        .iter()
                        .find_map(|name| line.strip_prefix(name))
                        .map(|rest| rest.trim_start_matches([' ', '=']))
                };
                let local = |text: &str| {
                    PathBuf::from(text.split(['[', ' ', ';']).next().unwrap_or_default())
                };
                if let Some(other) = option(&["--requirement", "--constraint", "-r", "-c"]) {
                    lists.push(list.with_file_name(other));
                } else if let Some(path) = option(&["--editable", "-e"]) {
                    self.is_editable = true;
                    self.own_packages.extend(Some(local(path)).filter(|_| !path.contains("://")));
                    self.inputs.extend(
                        ["pyproject.toml", "setup.py", "setup.cfg"]
                            .map(|name| local(path).join(name)),
                    );
                } else if !line.starts_with('#')
                    && (line.starts_with('.') || line.contains('/') || line.ends_with(".whl"))
                {
                    self.inputs.push(local(option(&["--find-links", "-f"]).unwrap_or(line)));
                }
            }
            self.inputs.push(list);
        }
        Ok(())
    }
}

impl Preparer<'_> {
    /// Gives the cache folder whose `env` is the environment, if one is installed.
    pub(super) async fn install(&self, packages: &Packages) -> Result<Option<String>, Error> {
        let Packages::Install(recipe) = packages else { return Ok(None) };
        // An environment stops working when the Python that made it is upgraded or removed.
        let which = self.workspace.inheritance() + "command -v python3 && python3 -V 2>&1 || :";
        let python = self.run(Lane::Quick, &which).await?;
        let inputs =
            recipe.inputs.iter().map(|input| self.snapshot.fingerprint(input).unwrap_or_default());
        let place = recipe.is_editable.then(|| self.tree.clone());
        let is_for_installers =
            |name: &str| ["PIP", "UV_", "CONDA_"].iter().any(|start| name.starts_with(start));
        let settings =
            exports(self.request.spec.env.iter().filter(|(name, _)| is_for_installers(name)));
        let key = digest(inputs.chain([recipe.script.clone(), python, settings]).chain(place));
        let cached = format!("{}/env-{key}", self.workspace.facts.cache);

        let script = format!(
            "{}{}(set -e\n{}\n)",
            exports(&self.request.spec.env),
            sh!("env={}/env; rm -rf \"$env\" \"$env\".*; cd {} || exit\n", cached, self.tree),
            recipe.script,
        );
        self.once(&cached, &format!("installing {}", recipe.list.display()), &script).await?;
        Ok(Some(cached))
    }
}
