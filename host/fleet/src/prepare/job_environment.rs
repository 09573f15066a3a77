//! Describes the folder, the Python environment and the variables that a job's commands get.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schedhost_protocol::command::{Activation, Command, JobEnvironment, Place, Task};

use super::{
    context::{Context, Preparation},
    references::path_words,
    strict::run_strictly,
    template::Template,
};
use crate::{Packages, Variables, member::MemberFolder, packages::Format};

/// Makes a job's environment for any copy of its project.
pub(super) struct JobEnvironments<'a> {
    member: &'a MemberFolder,
    request: &'a Preparation<'a>,
    packages: &'a Packages,
    /// Whether there is an `env` beside the project.
    has_environment: bool,
    /// The project's folders that go on `PYTHONPATH`.
    import_paths: Vec<PathBuf>,
}

impl<'a> JobEnvironments<'a> {
    /// Describes commands that need nothing from the project.
    pub fn new(member: &'a MemberFolder, request: &'a Preparation, packages: &'a Packages) -> Self {
        Self { member, request, packages, has_environment: false, import_paths: Vec::new() }
    }

    /// Describes commands that run in a copy of `template`.
    pub fn within(context: Context<'a>, packages: &'a Packages, template: &Template) -> Self {
        Self {
            has_environment: template.environment.is_some(),
            import_paths: import_paths(context, packages),
            ..Self::new(context.member, context.request, packages)
        }
    }

    /// Returns the environment for the folder `copy`, which holds `project`.
    pub fn of(&self, copy: &str) -> JobEnvironment {
        let folder = format!("{copy}/project");
        let roots = self.import_paths.iter().map(|path| Path::new(&folder).join(path));
        let python_path = roots.map(|root| root.components().as_path().display().to_string());
        let mut variables = self.variables();
        variables.extend(self.request.spec.env.clone());
        JobEnvironment {
            python_path: python_path.chain([self.module_folder()]).collect(),
            folder,
            activation: self.activation(copy),
            variables,
            aliases: format!("{}/aliases", self.member.facts().kit),
            secret_names: self.request.secrets.keys().cloned().collect(),
        }
    }

    fn activation(&self, copy: &str) -> Activation {
        let environment = format!("{copy}/env");
        match self.packages {
            Packages::Activate(command) => Activation::Command(command.clone()),
            Packages::Install(recipe) if self.has_environment => match recipe.format {
                Format::Conda => Activation::Conda(environment),
                _ => Activation::Virtualenv(environment),
            },
            _ => Activation::None,
        }
    }

    /// Returns the variables that the host sets for all of a member's commands.
    pub fn variables(&self) -> Variables {
        let mut variables = self.request.variables.clone();
        let mut set = |name: &str, value| variables.insert(name.to_owned(), value);
        set("PYTHONUNBUFFERED", "1".into());
        set("SCHEDHOST_AGENT", self.member.facts().agent.clone());
        set("SCHEDHOST_BELL", self.member.facts().wake_fifo.clone());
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

    /// Returns a task that runs the user's `script` in a step's copy of the project, with these
    /// further variables.
    pub fn run_script(
        &self,
        try_folder: &str,
        script: &str,
        bash: Option<&str>,
        variables: &Variables,
    ) -> Task {
        let place = Place::Job(self.of(&format!("{try_folder}/template")).into());
        let command = Command::default().at(place).with_all(variables);
        run_strictly(script, &format!("{try_folder}/command"), bash, command)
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
