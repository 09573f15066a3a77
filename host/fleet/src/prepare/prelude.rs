//! Writes the prelude, the shell text that puts a command in a job's folder and environment.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::{
    context::{Context, Preparation},
    references::path_words,
    strict::run_strictly,
    template::Template,
};
use crate::{
    Packages, Variables, kit,
    member::MemberFolder,
    packages::Format,
    quote::{exports, sh},
};

/// Activation scripts are often written for bash. A supervisor sources its script, so there `$0` is
/// not that script.
const PREFER_BASH: &str = r#"[ -n "${BASH_VERSION-}" ] || ! command -v bash >/dev/null || exec bash "${schedhost_script:-$0}" "$@"
"#;

pub(super) struct Prelude<'a> {
    member: &'a MemberFolder,
    request: &'a Preparation<'a>,
    packages: &'a Packages,
    /// Whether there is an `env` beside the project.
    has_environment: bool,
    /// The project's folders that go on `PYTHONPATH`.
    import_paths: Vec<PathBuf>,
}

impl<'a> Prelude<'a> {
    /// Creates a prelude for commands that need nothing from the project.
    pub fn new(member: &'a MemberFolder, request: &'a Preparation, packages: &'a Packages) -> Self {
        Self { member, request, packages, has_environment: false, import_paths: Vec::new() }
    }

    /// Creates a prelude for commands that run in a copy of `template`.
    pub fn within(context: Context<'a>, packages: &'a Packages, template: &Template) -> Self {
        Self {
            has_environment: template.environment.is_some(),
            import_paths: import_paths(context, packages),
            ..Self::new(context.member, context.request, packages)
        }
    }

    /// Returns the prelude for the folder `copy`, which holds `project`. The script defines
    /// `extend_python_path`, to be called once no more variables will be set. That function also
    /// keeps the environment first on `PATH`, and adds the kit's aliases for `python3` and `pip3`
    /// where the short names are missing.
    pub fn script(&self, copy: &str) -> String {
        let folder = format!("{copy}/project");
        let roots = self.import_paths.iter().map(|path| Path::new(&folder).join(path));
        let python_path = roots.map(|root| root.components().as_path().display().to_string());
        let python_path = python_path.chain([self.module_folder()]).join(":");
        [
            sh!("cd {} || exit\n", folder),
            self.activation(copy),
            sh!("cd {}\n", folder),
            exports(&self.variables()),
            exports(&self.request.spec.env),
            sh!(
                r#"schedhost_aliases={}
                extend_python_path() {{
                    export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{}
                    case $PATH: in "${{schedhost_first-}}"*) ;; *) PATH=$schedhost_first$PATH ;; esac
                    for schedhost_name in $schedhost_aliases; do
                        command -v "$schedhost_name" || ! command -v "$schedhost_name"3 ||
                            PATH=$PATH:{}/aliases/$schedhost_name
                    done >/dev/null
                }}
                "#,
                kit::ALIASES.join(" "),
                python_path,
                self.member.facts().kit
            ),
        ]
        .concat()
    }

    /// Returns shell text that activates the job's environment. The text sets `schedhost_first` to
    /// what it puts in front of `PATH`, with the closing colon.
    fn activation(&self, copy: &str) -> String {
        match self.packages {
            Packages::Activate(command) => {
                // This runs in a function, so that a sourced script does not see our arguments.
                let activate = sh!(
                    r#"schedhost_path=$PATH
                    activate() {{ eval {}; }}
                    activate >/dev/null ||
                        {{ echo 'error: the `activate` command failed' >&2; exit 1; }}
                    schedhost_first=$PATH: schedhost_first=${{schedhost_first%"$schedhost_path:"}}
                    "#,
                    command
                );
                let find_conda = include_str!("../../sh/find-conda.sh");
                [PREFER_BASH, find_conda, include_str!("../../sh/activate.sh"), &activate].concat()
            }
            Packages::Install(recipe) if self.has_environment => {
                // uv compiles no modules, so without a bytecode cache every job would compile them.
                let path = sh!(
                    "schedhost_first={}/env/bin:; export PATH=\"$schedhost_first$PATH\"; unset PYTHONHOME PYTHONDONTWRITEBYTECODE\n",
                    copy
                );
                if recipe.format != Format::Conda {
                    return path + &sh!("export VIRTUAL_ENV={}/env\n", copy);
                }
                let hooks = sh!(
                    r#"export CONDA_PREFIX={}/env
                    for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
                        [ ! -f "$hook" ] || . "$hook" >/dev/null
                    done
                    "#,
                    copy
                );
                [PREFER_BASH, &path, &hooks].concat()
            }
            _ => String::new(),
        }
    }

    /// Returns the variables that the host sets for all of a member's commands.
    pub fn variables(&self) -> Variables {
        let mut variables = self.request.variables.clone();
        let mut set = |name: &str, value| variables.insert(name.to_owned(), value);
        set("PYTHONUNBUFFERED", "1".into());
        set("SCHEDHOST_BELL", self.member.facts().wake_fifo());
        set("SCHEDHOST_PYTHONPATH", self.module_folder());
        if !self.request.spec.sees_all_gpus {
            // CUDA numbers devices as nvidia-smi does only in this order.
            set("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into());
            set("CUDA_VISIBLE_DEVICES", self.device_ids().join(","));
        }
        variables
    }

    /// Returns CUDA's names for the devices that the member may use.
    pub fn device_ids(&self) -> Vec<String> {
        let facts = self.member.facts();
        let all = facts.capacity.devices.iter().map(|device| device.index).collect_vec();
        let usable = if self.request.spec.sees_all_gpus { &all } else { self.request.devices };
        usable.iter().map(|&index| facts.device_id(index)).collect()
    }

    /// Returns the folder that holds the `schedhost` Python module.
    pub fn module_folder(&self) -> String {
        format!("{}/python", self.member.facts().kit)
    }

    /// Returns a script that runs its arguments as part of the member: see `supervise.sh` for the
    /// marks. In a container the script only runs them, because they already belong to the member
    /// and the machine's environment would be wrong there.
    pub fn enter_script(&self) -> String {
        let folder = self.member.path();
        let mark = self.member.mark();
        sh!(
            r#"[ -z "${{SCHEDHOST_CONTAINER-}}" ] || exec "$@"
            ulimit -S -m {} 2>/dev/null; export SCHEDHOST_MARK={}
            [ ! -e {}/stopped ] || exit 143
            . {}/prelude; extend_python_path; exec "$@""#,
            mark,
            mark,
            folder,
            folder
        )
    }

    /// Returns shell text that runs the user's `command` in a step's copy of the project.
    pub fn command_script(&self, try_folder: &str, command: &str) -> String {
        let script = self.script(&format!("{try_folder}/template"))
            + "extend_python_path\n"
            + &run_strictly(command, &format!("{try_folder}/command"));
        // The prelude may restart its script under bash, so it must not be the step's own script.
        let file = format!("{try_folder}/prelude");
        sh!("printf %s {} >{} && sh {}", script, file, file)
    }
}

fn import_paths(context: Context, packages: &Packages) -> Vec<PathBuf> {
    if let Some(recipe) = packages.recipe().filter(|recipe| recipe.format != Format::Overlay) {
        let roots = recipe.import_roots().into_iter();
        return roots.flat_map(|root| [root.join("src"), root.to_owned()]).collect();
    }
    // The user's own environment is visible. It may have another version of the project's packages,
    // as when a later job's `setup` installs them there, so the job's own copy must come first.
    let Context { request, snapshot, .. } = context;
    let setup = request.spec.setup.as_ref().map(|setup| setup.command.as_str());
    let root = (setup.is_some() || packages.recipe().is_some()).then_some(".");
    let is_package = |folder: &&Path| {
        ["pyproject.toml", "setup.py"]
            .iter()
            .any(|name| snapshot.file(&folder.join(name)).is_some())
    };
    let folders = root.into_iter().chain(setup.into_iter().flat_map(path_words)).map(Path::new);
    let sources = folders.unique().filter(is_package).map(|folder| {
        // If `src` is itself a package, its modules would hide others, as `src/logging.py` does.
        let src = folder.join("src");
        let is_src_layout =
            snapshot.resolve(&src).is_some() && snapshot.file(&src.join("__init__.py")).is_none();
        if is_src_layout { src } else { folder.to_owned() }
    });
    sources.collect()
}
