//! The shell text that puts a command in a job's folder and environment.

use itertools::Itertools;

use super::{Packages, Preparation, packages::FIND_CONDA};
use crate::{
    Variables, Workspace,
    quote::{exports, sh},
};

pub(super) struct Prelude<'a> {
    pub workspace: &'a Workspace,
    pub request: &'a Preparation<'a>,
    pub packages: &'a Packages,
    /// The cache folder of the installed environment.
    pub environment: Option<&'a str>,
}

impl Prelude<'_> {
    /// It defines `extend_python_path`, to be called once no more variables will be set.
    pub fn script(&self, folder: &str) -> String {
        let mut python_path = self.module_folder();
        let activation = match (self.packages, self.environment) {
            (Packages::Activate(command), _) => {
                // In a function, so that a sourced script does not take our arguments for its own.
                let activate = sh!(
                    r#"activate() {{ eval {}; }}
                    activate >/dev/null ||
                        {{ echo 'error: the `activate` command failed' >&2; exit 1; }}
                    "#,
                    command
                );
                [FIND_CONDA, include_str!("../../sh/activate.sh"), &activate].concat()
            }
            (Packages::Install(recipe), Some(cached)) => {
                for package in recipe.own_packages.iter().map(|package| package.display()) {
                    python_path =
                        format!("{folder}/{package}/src:{folder}/{package}:{python_path}");
                }
                let variable = if recipe.is_conda { "CONDA_PREFIX" } else { "VIRTUAL_ENV" };
                sh!(
                    r#"export {}={}/env PATH={}/env/bin:"$PATH"; unset PYTHONHOME
                    for hook in {}/env/etc/conda/activate.d/*.sh; do
                        [ ! -f "$hook" ] || . "$hook" >/dev/null
                    done
                    "#,
                    variable,
                    cached,
                    cached,
                    cached
                )
            }
            _ => String::new(),
        };
        [
            sh!("cd {} || exit\n", folder),
            activation,
            sh!("cd {}\n", folder),
            exports(&self.variables()),
            exports(&self.request.spec.env),
            sh!("extend_python_path() {{ export PYTHONPATH=\"${{PYTHONPATH:+$PYTHONPATH:}}\"{}; }}\n", python_path),
        ]
        .concat()
    }

    /// Those that the host sets for all of a member's commands.
    pub fn variables(&self) -> Variables {
        let mut variables = self.request.variables.clone();
        let mut set = |name: &str, value| variables.insert(name.to_owned(), value);
        set("PYTHONUNBUFFERED", "1".into());
        set("SCHEDHOST_BELL", self.workspace.facts.bell());
        set("SCHEDHOST_PYTHONPATH", self.module_folder());
        if !self.request.spec.sees_all_gpus {
            // CUDA numbers devices as nvidia-smi does only in this order.
            set("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into());
            set("CUDA_VISIBLE_DEVICES", self.device_ids().join(","));
        }
        variables
    }

    /// What CUDA calls the devices that the member may use.
    pub fn device_ids(&self) -> Vec<String> {
        let facts = &self.workspace.facts;
        let all = facts.capacity.devices.iter().map(|device| device.index).collect_vec();
        let usable = if self.request.spec.sees_all_gpus { &all } else { self.request.devices };
        usable.iter().map(|&index| facts.device_id(index)).collect()
    }

    /// Where the `schedhost` Python module is.
    pub fn module_folder(&self) -> String {
        format!("{}/python", self.workspace.facts.kit)
    }

    /// A script that runs its arguments as part of the member: see `supervise.sh` for the marks.
    /// In a container they are that already, and the machine's environment would be wrong.
    pub fn enter_script(&self) -> String {
        let Workspace { folder, mark, .. } = self.workspace;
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

    /// Shell text that runs the user's `command` in `folder`.
    pub fn running(&self, folder: &str, command: &str) -> String {
        self.script(folder) + &sh!("extend_python_path\nsh -c {}", command)
    }
}
