//! Writes the shell commands that install a recipe. They run in a copy of the project, and fill the
//! folder `$env`.

use std::path::Path;

use itertools::Itertools;

use super::recipe::{Format, Recipe, is_python_version};
use crate::{
    Error,
    quote::{command_line, sh},
};

/// Jobs expect the tools that `python3 -m venv` provides. setuptools 81 dropped `pkg_resources`.
const SEED_PACKAGES: &str = r#"pip 'setuptools<81; python_version<"3.12"'"#;
/// Prints the lines of a `.pth` file that makes the machine's own packages visible.
const MACHINE_PACKAGES: &str = r#"import sys
for path in sys.path:
    if path.endswith("-packages"): print(f"import site; site.addsitedir({path!r})")"#;
const SITE_PACKAGES: &str = "import sysconfig; print(sysconfig.get_path('purelib'))";

pub(crate) enum Installer {
    Uv { program: String, cache: String, options: Vec<String> },
    Pip,
}

impl Installer {
    /// Installs uv in the folder `$folder`, for a machine that has none.
    pub const GET_UV: &str = r#"python3 -m pip install -q --disable-pip-version-check --no-input --target "$folder" uv ||
        { python3 -m venv "$folder" && "$folder/bin/pip" install -q --disable-pip-version-check --no-input uv; }"#;

    /// Returns whether the output of `uv --version` names a version with every option used here.
    pub fn is_recent_uv(version: &str) -> bool {
        let numbers = version.split([' ', '.']).filter_map(|part| part.parse::<u32>().ok());
        numbers.take(2).collect_tuple().is_some_and(|version: (_, _)| version >= (0, 8))
    }

    /// Returns shell text that creates the environment and installs the list. `extends_machine`
    /// says whether an overlay gets the machine's own Python, and so can use its packages.
    pub fn install(&self, recipe: &Recipe, extends_machine: bool) -> Result<String, Error> {
        let list = Path::new(".").join(&recipe.list);
        let list = list.display();
        let folder = Path::new(".").join(recipe.folder());
        let folder = folder.display();
        let packages = match (&recipe.format, self) {
            (Format::Conda, _) => {
                let create = sh!(
                    r#"CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
                    "$(find_conda micromamba mamba conda)" env create -q -p "$env" -f {}"#,
                    list
                );
                return Ok([include_str!("../../sh/find-conda.sh"), &create].concat());
            }
            (Format::UvLock | Format::Pylock, Self::Pip) => {
                return Err(Error::on_machine(format!(
                    "{} needs uv, which could not be installed; install it on the machine",
                    recipe.list.display()
                )));
            }
            (Format::UvLock, _) => uv_sync(recipe) + " --no-install-workspace",
            (Format::PoetryLock { groups }, _) => {
                let groups = groups.iter().map(|group| format!("--with={group}"));
                export(
                    recipe,
                    "poetry poetry-plugin-export",
                    "poetry export",
                    &command_line(groups),
                )
            }
            (Format::PdmLock, _) => export(recipe, "pdm", "pdm export", ""),
            (Format::Pipfile { is_locked, requirements }, _) => {
                // Without `--deploy`, pipenv replaces a lock that is out of date and says nothing.
                let deploy = if *is_locked { " --deploy" } else { "" };
                let pipenv = sh!(
                    r#"get_tool pipenv
                    VIRTUAL_ENV=$env PIPENV_PIPFILE={}/Pipfile "$tool/bin/pipenv" install"#,
                    folder
                );
                let more = requirements.iter().map(|file| sh!("\nadd -r {}", file.display()));
                format!("{pipenv}{deploy}{}", more.format(""))
            }
            (Format::Pyproject { listed: Some(listed) }, Self::Pip) => {
                format!("add -- {}", command_line(listed))
            }
            (Format::Pyproject { listed: None }, Self::Pip) => sh!("add {}", folder),
            (Format::Pyproject { .. }, _) => sh!("(cd {}; add -r pyproject.toml)", folder),
            (Format::Requirements | Format::Pylock, _) => sh!("add -r {}", list),
            (Format::Overlay, _) if extends_machine => sh!(
                r#"python3 -c {} >"$("$env/bin/python" -c {})/zz-machine.pth""#,
                MACHINE_PACKAGES,
                SITE_PACKAGES
            ),
            (Format::Overlay, _) => String::new(),
        };
        Ok([self.functions(recipe), self.create(recipe), packages].join("\n"))
    }

    /// Returns shell text that installs the project's own packages from the copy that it runs in,
    /// over those from the copy that the environment was built in. They are editable where the list
    /// allows, so that a job imports them from its own folder.
    pub fn install_own_packages(&self, recipe: &Recipe) -> String {
        let argument = |path: &Path, is_editable: bool| {
            let flag = if is_editable { " -e" } else { "" };
            format!("{flag} {}", sh!("{}", Path::new(".").join(path).display()))
        };
        let unlisted = recipe.unlisted_package.iter().map(|path| argument(path, true)).join("");
        let packages = recipe.local_packages.iter();
        let listed = packages.map(|local| argument(&local.path, local.is_editable)).join("");
        let command = match (&recipe.format, self) {
            (Format::UvLock, _) => uv_sync(recipe),
            (Format::Requirements, _) | (Format::Pyproject { .. }, Self::Uv { .. }) => {
                sh!("add -r {}", Path::new(".").join(&recipe.list).display()) + &unlisted
            }
            (Format::Overlay, _) => format!("add{unlisted}"),
            _ => format!("add --no-deps{listed}{unlisted}"),
        };
        format!("{}\n{command}", self.functions(recipe))
    }

    /// Defines `add ARGUMENT...`, which installs into `$env`, and `get_tool PACKAGE...`, which
    /// installs a program into `$tool`.
    fn functions(&self, recipe: &Recipe) -> String {
        match self {
            Self::Uv { program, cache, options } => {
                let options = command_line(options.iter().chain(&recipe.requirements.uv_options));
                sh!("uv={}; export UV_CACHE_DIR={}\n", program, cache)
                    + &format!(
                        r#"add() {{ "$uv" pip install --python "$env/bin/python" {options} "$@"; }}
                        get_tool() {{
                            "$uv" venv -q --no-project --python "$env/bin/python" "$tool"
                            (env=$tool; unset UV_CONSTRAINT; add -q "$@")
                        }}"#
                    )
            }
            Self::Pip => r#"
                add() { "$env/bin/python" -m pip install --disable-pip-version-check --no-input "$@"; }
                get_tool() { "$env/bin/python" -m venv "$tool"; (env=$tool; add -q "$@"); }"#
                .into(),
        }
    }

    fn create(&self, recipe: &Recipe) -> String {
        let pin = recipe.pinned_python.as_deref();
        let create = match (self, pin) {
            // pyenv also takes the name of one of its own environments there.
            (_, Some(name)) if !is_python_version(name) => {
                r#"python=$(pyenv which python) && "$python" -m venv "$env""#.into()
            }
            (Self::Uv { .. }, _) => {
                let python = pin.or(recipe.required_python.as_deref()).unwrap_or("python3");
                let venv = sh!(r#""$uv" venv -q --no-project --python {} "$env""#, python);
                format!(
                    r#"{venv} && {{ add -q {SEED_PACKAGES} 2>/dev/null || "$env/bin/python" -m ensurepip >/dev/null || :; }}"#
                )
            }
            (Self::Pip, Some(version)) => sh!(
                r#"python{} -m venv "$env" &&
                case $("$env/bin/python" -V). in "Python "{}.*) ;; *) false ;; esac"#,
                version.split('.').take(2).join("."),
                version
            ),
            (Self::Pip, None) => r#"python3 -m venv "$env""#.into(),
        };
        let problem = match (pin, &recipe.required_python) {
            (Some(pin), _) => format!(
                "error: Python {pin}, which .python-version asks for, is not available; \
                 install it on the machine, or change that file"
            ),
            (None, required) => format!(
                "error: cannot make a Python environment; install Python {} with its venv module \
                 (python3-venv on Debian)",
                required.as_deref().unwrap_or("3")
            ),
        };
        format!("{create} || {}", sh!("{{ printf '%s\\n' {} >&2; exit 1; }}", problem))
    }
}

/// `--inexact` keeps pip, so that `pip install` in a job does not reach the machine's own Python.
fn uv_sync(recipe: &Recipe) -> String {
    sh!(
        r#"UV_PROJECT_ENVIRONMENT=$env "$uv" sync --frozen --inexact --python "$env/bin/python" --project ./{}"#,
        recipe.folder().display()
    )
}

/// Returns shell text in which the lock file's own tool exports it as a requirements file, which is
/// then installed as it is.
fn export(recipe: &Recipe, packages: &str, command: &str, options: &str) -> String {
    let enter = sh!("cd ./{}", recipe.folder().display());
    format!(
        r#"get_tool {packages}
        {enter}
        VIRTUAL_ENV=$env PDM_CHECK_UPDATE=false "$tool"/bin/{command} --without-hashes {options} -o "$tool/locked.txt"
        PROJECT_ROOT=$PWD add --no-deps -r "$tool/locked.txt""#
    )
}
