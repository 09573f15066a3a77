//! `run` works out which jobs and plugins its arguments mean, and submits the jobs.

use std::{
    env,
    num::NonZero,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use schedhost_sandbox::PluginKind;
use schedhost_spec::{
    config::{
        self, Command, Job, Launcher, suggestion,
        values::{Gpus, Memory, ProjectPath},
    },
    draft::JobRequest,
};

use super::{approval::Prompts, dry_run, submit::submit};
use crate::{
    args::{Run, plugins::PluginFlags},
    clouds::Clouds,
    configuration::{self, Policies},
    drafting::{DraftedJobs, KeyOrigin},
    output::terminal::{say, warn},
    plugin_lookup::{PluginLookup, is_same_plugin},
    project::{ConfigFormat, Folder, Project},
    upload::script_of,
};
use schedhost_daemon::admission::FindPlugin;

const SCRIPT_NODES: u16 = 2;
const SCRIPT_VRAM: Memory = Memory(8_000_000_000 >> 20);

pub async fn run(args: Run, project: Option<PathBuf>) -> Result<ExitCode> {
    ensure!(
        args.stray.is_empty(),
        "put `--` before a command, as in `schedhost run -- python train.py`"
    );
    let given = args.folder.as_deref().or(project.as_deref());
    let (folder, script) = match &args.script {
        Some(script) => {
            locate_script(script, given).map(|(folder, script)| (folder, Some(script)))?
        }
        None => (Folder::locate(given)?, None),
    };
    let project = Project::load(&folder)?;
    let (mut jobs, origin) = match ad_hoc_job(&args, script, &project) {
        Some(job) => (IndexMap::from([job]), KeyOrigin::CommandLine),
        None => (configured_jobs(&args, &project)?, KeyOrigin::ConfigFile),
    };
    if !args.command.is_empty()
        && given.is_none()
        && env::current_dir().is_ok_and(|here| here != folder.0)
    {
        say(format_args!("The command runs from the project's folder, {}.", folder.0.display()));
    }

    let lookup = PluginLookup::new(&project)?;
    let ChosenPlugins { policies, launchers, clouds: tables } =
        ChosenPlugins::by_kind(&args.plugins, &lookup)?;
    for job in jobs.values_mut() {
        args.job.apply_to(job);
        if !launchers.is_empty() {
            job.launcher.0.clone_from(&launchers);
        }
        if !tables.is_empty() {
            job.rent_from(&tables.iter().map(|(name, _)| name.clone()).collect_vec());
        }
    }
    let used = jobs.values().flat_map(Job::clouds);
    let mut clouds = Clouds::open(&lookup, used.filter(|_| tables.is_empty() && !args.mock))?;
    tables.iter().try_for_each(|(name, table)| clouds.add(&lookup, name, table))?;
    let configuration = configuration::load_with(&lookup, policies, &clouds)?;
    let request = |(name, job): (&String, _)| JobRequest {
        mock: args.mock,
        ..project.job_request(name, job)
    };
    let requests = jobs.iter().map(request).collect_vec();
    let mut jobs = DraftedJobs::new(&lookup, requests, origin)?;
    let warnings = jobs.check(&lookup, &clouds)?;
    if args.dry_run {
        // A real run gets these warnings from the daemon.
        warnings.into_iter().for_each(warn);
        dry_run::show(&lookup, &jobs.drafts, args.watch.format).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let prompts = if args.yes || args.mock { Prompts::Skipped } else { Prompts::Allowed };
    submit(&lookup, &configuration, jobs, &args.watch, prompts).await
}

/// Returns a job module's project and its path there. The project is the one given, or else the one
/// that contains the module, or else the current folder.
fn locate_script(script: &Path, given: Option<&Path>) -> Result<(Folder, ProjectPath)> {
    let given = given.map(|given| Folder::locate(Some(given))).transpose()?;
    let in_project =
        given.as_ref().map(|folder| folder.0.join(script)).filter(|path| path.exists());
    let path = std::path::absolute(in_project.as_deref().unwrap_or(script))?;
    ensure!(
        path.is_file(),
        "the script {} does not exist; give the path of a job module",
        script.display()
    );
    let parent = path.with_file_name("").canonicalize()?;
    let here = env::current_dir().ok().filter(|here| parent.starts_with(here));
    let folder = given
        .or_else(|| Folder::above(&parent))
        .unwrap_or_else(|| Folder(here.unwrap_or(parent.clone())));
    let inside = parent.strip_prefix(&folder.0).with_context(|| {
        format!("the script {} is outside the project {}", script.display(), folder.0.display())
    })?;
    let script = ProjectPath(inside.join(path.file_name().unwrap_or_default()));
    Ok((folder, script))
}

fn ad_hoc_job(args: &Run, script: Option<ProjectPath>, project: &Project) -> Option<(String, Job)> {
    let (job, subject) = match (script, args.command.as_slice()) {
        (Some(script), _) => {
            let subject = script.0.clone();
            // These are `sched`'s defaults, but in a fleet with no such GPU the job runs on CPUs.
            let uses_default_gpus = (args.job.general.vram.is_none() || args.job.rent.compose)
                && args.job.general.gpus.is_none()
                && args.job.general.gpu.is_none();
            let (gpus, vram) = uses_default_gpus.then_some((Gpus::Auto, SCRIPT_VRAM)).unzip();
            let nodes = NonZero::new(SCRIPT_NODES).map(Into::into);
            (Job { script: Some(script), nodes, gpus, vram, ..Job::default() }, subject)
        }
        (None, []) => return None,
        // One word with spaces in it is a shell command, as it is to ssh.
        (None, [line])
            if line.contains(char::is_whitespace) && !project.folder.join(line).exists() =>
        {
            let subject = line.split_whitespace().next().unwrap_or_default().into();
            (Job { command: Some(Command::Shell(line.clone())), ..Job::default() }, subject)
        }
        (None, argv) => {
            let subject = script_of(argv).unwrap_or(argv[0].as_ref()).to_owned();
            (Job { command: Some(Command::Argv(argv.to_vec())), ..Job::default() }, subject)
        }
    };
    let stem = subject.file_stem().unwrap_or_default().to_string_lossy();
    let is_valid_name = stem.starts_with(char::is_alphabetic)
        && stem.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    Some((
        args.job
            .name
            .clone()
            .unwrap_or_else(|| if is_valid_name { &stem } else { "command" }.into()),
        job,
    ))
}

fn configured_jobs(args: &Run, project: &Project) -> Result<IndexMap<String, Job>> {
    let all = &project.config.jobs;
    let folder = project.folder.display();
    let file = config::FILE;
    ensure!(
        args.job.name.is_none(),
        "--name is for --script and commands; --job chooses among the project's jobs"
    );
    if project.format == ConfigFormat::Labml {
        bail!("a labml project has servers but no jobs; run one with `schedhost run -- COMMAND`");
    } else if !project.folder.join(file).exists() {
        bail!(
            "there is no {file} in {folder}; \
             `schedhost init` makes a project, and `schedhost run -- COMMAND` needs none"
        );
    } else if all.is_empty() {
        bail!(
            "{file} has no jobs; \
             add a [jobs.NAME] table with a `command`, or use `schedhost run -- COMMAND`"
        );
    } else if let Some(name) = args.jobs.iter().find(|name| !all.contains_key(*name)) {
        bail!("{file} has no job {name}; {}", suggestion(name, all.keys().map(String::as_str)));
    } else if args.jobs.is_empty() && all.values().all(|job| job.manual) {
        bail!("every job of {file} is `manual`; choose one with --job");
    }
    let runs_by_default = |job: &Job| args.jobs.is_empty() && !job.manual;
    let chosen = all.iter().filter(|(name, job)| runs_by_default(job) || args.jobs.contains(name));
    Ok(chosen.map(|(name, job)| (name.clone(), job.clone())).collect())
}

/// The plugins named on the command line, sorted by kind.
#[derive(Default)]
struct ChosenPlugins<'a> {
    policies: Policies<'a>,
    launchers: Vec<Launcher>,
    clouds: Vec<(String, config::Cloud)>,
}

impl<'a> ChosenPlugins<'a> {
    fn by_kind(flags: &'a PluginFlags, lookup: &PluginLookup) -> Result<Self> {
        let mut chosen = Self::default();
        for flag in &flags.0 {
            let plugin = flag.name.clone();
            let settings = flag.settings.clone();
            let kind =
                if flag.is_launcher { PluginKind::Launcher } else { lookup.kind(&plugin)? };
            match kind {
                PluginKind::Placement | PluginKind::Acquisition => {
                    chosen.policies.choose(flag, kind)?
                }
                PluginKind::Launcher => chosen.launchers.push(Launcher { plugin, settings }),
                PluginKind::Cloud => {
                    let (name, mut table) = cloud_of(&plugin, lookup.project);
                    table.settings.extend(settings);
                    chosen.clouds.push((name, table));
                }
            }
        }
        Ok(chosen)
    }
}

/// Returns the project's cloud table for an adapter, or else a new one named after its file.
fn cloud_of(plugin: &str, project: &Project) -> (String, config::Cloud) {
    let stem = Path::new(plugin).file_stem().unwrap_or_default().to_string_lossy();
    let tables = || project.config.clouds.iter();
    let known = tables()
        .find(|(name, table)| is_same_plugin(table.plugin.as_ref().unwrap_or(name), plugin));
    let known = known.or_else(|| tables().find(|(name, _)| **name == stem));
    let (name, table) = known.map_or((stem.to_string(), Default::default()), |(name, table)| {
        (name.clone(), table.clone())
    });
    (name, config::Cloud { plugin: Some(plugin.to_owned()), ..table })
}
