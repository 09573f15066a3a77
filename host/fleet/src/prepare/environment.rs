//! Builds a job's Python environment, once on each machine for each set of inputs.

use std::path::{Path, PathBuf};

use super::{
    context::Context,
    key::digest,
    references::References,
    step::{Commands, Step},
    template::Template,
};
use crate::{
    Error, ErrorKind, Variables,
    member::MemberFolder,
    packages::{Format, Installer, InstallerSettings, Recipe},
    quote::{command_line, exports, sh},
    session::Lane,
};

/// The files from which build systems take a package's name, dependencies and entry points.
const METADATA_FILES: [&str; 3] = ["pyproject.toml", "setup.py", "setup.cfg"];

pub(super) struct Environment<'a> {
    /// The cache folder that holds `env`.
    pub folder: String,
    pub recipe: &'a Recipe,
    settings: InstallerSettings,
}

/// Returns `None` if the machine's own Python is all that the recipe asks for.
pub(super) async fn install<'a>(
    context: Context<'_>,
    recipe: &'a Recipe,
    template: &Template,
) -> Result<Option<Environment<'a>>, Error> {
    let Context { member, request, .. } = context;
    let probe = job_variables(context) + &sh!("cd {}/project\n", template.folder);
    let report = context.run(Lane::Quick, &(probe + InstallerSettings::SCRIPT)).await?;
    let settings = InstallerSettings::parse(&report)?;
    let has_python = recipe.pinned_python.as_ref().is_none_or(|pin| settings.has_python(pin));
    if recipe.format == Format::Overlay && !recipe.has_own_packages() && has_python {
        return Ok(None);
    }

    let folder = format!("{}/env-{}", member.facts().cache, key(context, recipe, &settings));
    let activity = format!("installing {}", recipe.list.display());
    let step = Step { context, folder: folder.clone(), activity };
    let environment = Environment { folder: folder.clone(), recipe, settings };
    if step.result().await?.is_some() {
        if !step.discard_if_modified(&folder, &["env".into()]).await? {
            return Ok(Some(environment));
        }
        // The changed file is also a hard link to the one in uv's cache.
        context.run(Lane::Slow, &sh!("remove {}/*", uv_cache(member))).await?;
    }

    let (installer, variables) = match recipe.format {
        Format::Conda => (Installer::Pip, Variables::new()),
        _ => environment.installer(context).await?,
    };
    let install = installer.install(recipe, has_python)?;
    let script = |try_folder: &str| {
        let begin = sh!(
            r#"set -e; env={}/env; tool={}/template/tool; rm -rf "$env"; cd {}/template/project"#,
            folder,
            try_folder,
            try_folder
        );
        let version = git_version_script(context);
        format!("{}{begin}\n{version}{install}", exports(&request.spec.env))
    };
    let finish = |try_folder: &str| {
        sh!("remove {}/template; cd {}\n", try_folder, folder)
            + &share_bytecode(member, &folder)
            + &sh!("find_paths {}/env env; seal env", member.facts().below_workdir(&folder))
    };
    let template = Some(template);
    step.complete(Commands {
        template,
        reads_inputs: false,
        variables,
        script: &script,
        finish: &finish,
    })
    .await?;
    Ok(Some(environment))
}

impl Environment<'_> {
    /// Chooses uv wherever it is available. The variables give uv the machine's settings for pip.
    pub async fn installer(&self, context: Context<'_>) -> Result<(Installer, Variables), Error> {
        let program = if self.recipe.needs_pip { None } else { find_uv(context).await? };
        let Some(program) = program else { return Ok((Installer::Pip, Variables::new())) };

        let links = command_line(self.settings.find_links());
        let existing = sh!("mkdir -p {0}; touch {0}/used; ", uv_cache(context.member))
            + &sh!("cd {}/template/project\n", context.mirror)
            + &format!(
                r#"for link in {links}; do
                    case $link in *://*) ;; *) [ -e "$link" ] || continue ;; esac; printf '%s\n' "$link"
                done"#
            );
        let existing = context.run(Lane::Quick, &existing).await?;
        let variables = self.settings.uv_variables(self.recipe, &Vec::from_iter(existing.lines()));
        let options = self.settings.uv_options().map(String::from).collect();
        Ok((Installer::Uv { program, cache: uv_cache(context.member), options }, variables))
    }
}

/// Returns shell text that runs `share_bytecode.py` in a folder that holds a new `env`.
pub(super) fn share_bytecode(member: &MemberFolder, folder: &str) -> String {
    sh!(
        "[ ! -x env/bin/python ] || env/bin/python -IS {}/share_bytecode.py env {}/bytecode\n",
        member.facts().kit,
        folder
    )
}

/// Returns the files that say what the project's own packages are and need.
pub(super) fn metadata_files(context: Context) -> Vec<PathBuf> {
    let is_metadata = |path: &&Path| METADATA_FILES.iter().any(|name| path.ends_with(name));
    let mut files: Vec<_> = context.snapshot.files().filter(is_metadata).map(Into::into).collect();
    // A build system may read the dependencies from a list that these files name.
    let named = References::of_files(context, &files).files;
    let is_list = |path: &PathBuf| path.extension().is_some_and(|end| end == "txt" || end == "in");
    files.extend(named.into_iter().filter(is_list));
    files
}

/// Returns shell text that tells a package its Git version, because a snapshot has no `.git`. The
/// text runs in a copy of the project, and writes the file that `git archive` would fill.
pub(super) fn git_version_script(context: Context) -> String {
    let Context { request, snapshot, .. } = context;
    let uses_git = METADATA_FILES.iter().any(|name| {
        let text =
            request.blob_store.read(snapshot, name.as_ref()).ok().flatten().unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        ["setuptools_scm", "setuptools-scm", "hatch-vcs", "\"scm\""]
            .iter()
            .any(|it| text.contains(it))
    });
    if !uses_git {
        return String::new();
    }
    let revision = request.spec.revision.as_ref();
    let description =
        revision.and_then(|revision| revision.description.as_deref()).unwrap_or("0.0");
    let mut numbers = description.split(|c: char| !c.is_ascii_digit() && c != '.');
    let version = numbers.find(|part| part.starts_with(|c: char| c.is_ascii_digit()));
    sh!(
        r#"printf 'describe-name: %s\n' {} >.git_archival.txt
        export PDM_BUILD_SCM_VERSION="${{PDM_BUILD_SCM_VERSION:-{}}}"
        "#,
        description,
        version.map_or("0.0", |version| version.trim_end_matches('.'))
    )
}

fn key(context: Context, recipe: &Recipe, settings: &InstallerSettings) -> String {
    let mut inputs = recipe.inputs.clone();
    inputs.extend(settings.named_paths().map(PathBuf::from));
    if recipe.format != Format::Overlay && recipe.has_own_packages() {
        inputs.extend(metadata_files(context));
    }
    let references = References::of_files(context, &inputs);
    let pin = recipe.pinned_python.clone().unwrap_or_default();
    let surroundings = [settings.fingerprint.clone(), pin, references.variables(context)];
    digest(inputs.iter().map(|input| context.fingerprint(input)).chain(surroundings))
}

/// Returns shell text that sets the variables which an installer would see.
fn job_variables(context: Context) -> String {
    let Context { inherited, request, .. } = context;
    inherited.script() + &exports(request.secrets) + &exports(&request.spec.env)
}

/// Returns our own cache folder for uv. The user's is not used, since the cache's files are hard
/// links to files that jobs can write to.
fn uv_cache(member: &MemberFolder) -> String {
    format!("{}/downloads", member.facts().cache)
}

/// Returns the machine's own uv if that is recent enough, and otherwise installs one with pip.
async fn find_uv(context: Context<'_>) -> Result<Option<String>, Error> {
    let find = job_variables(context)
        + r#"PATH=$PATH:$HOME/.local/bin:$HOME/.cargo/bin; command -v uv && uv --version || :"#;
    if let Some((program, version)) = context.run(Lane::Quick, &find).await?.split_once('\n')
        && Installer::is_recent_uv(version)
    {
        return Ok(Some(program.to_owned()));
    }

    let folder = format!("{}/uv", context.member.facts().cache);
    let step = Step { context, folder, activity: "downloading uv".into() };
    let script = |try_folder: &str| {
        let variables = exports(&context.request.spec.env);
        format!("{variables}{}{}", sh!("folder={}/uv\n", try_folder), Installer::GET_UV)
    };
    let finish = |_: &str| String::new();
    let commands = Commands {
        template: None,
        reads_inputs: false,
        variables: Variables::new(),
        script: &script,
        finish: &finish,
    };
    let result = match step.result().await? {
        Some(folder) => Ok(folder),
        None => step.complete(commands).await,
    };
    match result {
        Ok(folder) => Ok(Some(format!("{folder}/uv/bin/uv"))),
        Err(error) if matches!(error.kind(), ErrorKind::CommandFailed { .. }) => {
            context.announce("uv cannot be downloaded, so pip installs the packages");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
