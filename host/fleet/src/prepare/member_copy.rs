//! Brings a machine's caches up to date, and gives a member its own copy of them.

use schedhost_protocol::member::{FillFolder, Filled, FinishFolder};

use super::{
    build, context::Context, data, environment, job_environment::JobEnvironments, mirror,
    send_inputs::send_inputs, template::Template,
};
use crate::{Error, Packages, ScriptFile, outputs::outputs_of};

const ACTIVITY: &str = "copying the project";

/// Updates the machine's caches and copies them to the member's folder.
pub(super) async fn fill_folder(
    context: Context<'_>,
    packages: &Packages,
) -> Result<Template, Error> {
    let Context { member, request, mirror, .. } = context;
    let mut template = Template::of_mirror(mirror);
    let needs_only_files =
        request.spec.setup.is_none() && request.spec.data.is_empty() && packages.recipe().is_none();
    if needs_only_files {
        // Any number of members may copy a mirror that is up to date.
        let _lock = member.machine().locks().shared(mirror).await;
        if copy_to_member(context, &template, packages).await? != Filled::Stale {
            return Ok(template);
        }
    }
    let _lock = member.machine().locks().exclusive(mirror).await;
    mirror::sync(context, mirror).await.map_err(|error| error.during(ACTIVITY))?;
    let mut environment = None;
    if let Some(recipe) = packages.recipe() {
        environment = environment::install(context, recipe, &template).await?;
        template.environment = environment.as_ref().map(|it| it.folder.clone());
    }
    data::provide(context, packages, environment.as_ref(), &mut template).await?;
    let template = build::build(context, packages, environment.as_ref(), template).await?;
    if copy_to_member(context, &template, packages).await? == Filled::Stale {
        let problem = "a scheduler with a copy of this state folder has changed it meanwhile";
        return Err(Error::on_machine(problem).during(ACTIVITY));
    }
    Ok(template)
}

async fn copy_to_member(
    context: Context<'_>,
    template: &Template,
    packages: &Packages,
) -> Result<Filled, Error> {
    let Context { member, request, snapshot, .. } = context;
    let facts = member.facts();
    let own = [facts.kit.clone(), facts.agent_folder().display().to_string()];
    let fill = FillFolder {
        copy: template.copy_for_member(facts, member.path(), snapshot.id()),
        environment: JobEnvironments::within(context, packages, template).of(member.path()),
        uses: own.into_iter().chain(template.caches().map(String::from)).collect(),
        files: further_files(context),
        // Every job has the default launcher, `plain`, which does not enter members.
        enter_mark: (request.spec.launchers.len() > 1).then(|| member.mark()),
        // The inputs come before the baseline, so that they do not count as the job's own outputs.
        finish: request.inputs.is_empty().then(|| outputs_of(request.spec)),
    };
    let filled = member.link().call(fill).await.map_err(|error| error.during(ACTIVITY))?;
    if filled == Filled::Copied && !request.inputs.is_empty() {
        send_inputs(context, template, member.path()).await?;
        let outputs = outputs_of(request.spec);
        member.link().call(FinishFolder { folder: member.path().into(), outputs }).await?;
    }
    Ok(filled)
}

/// Returns the member's long scripts, and the marker that a rental's watchdog reads.
fn further_files(Context { request, .. }: Context) -> Vec<(String, String)> {
    let roles = request.spec.given_roles().iter();
    let commands = roles.flat_map(|role| [&role.command].into_iter().chain(&role.resume_command));
    let scripts = commands.filter_map(|command| ScriptFile::of(command));
    let waits = request.waits_for_host.then(|| ("waits".to_owned(), String::new()));
    scripts.map(|file| (file.name(), file.text().to_owned())).chain(waits).collect()
}
