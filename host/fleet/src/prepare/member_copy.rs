//! Brings a machine's caches up to date, and gives a member its own copy of them.

use itertools::Itertools;

use super::{
    build, context::Context, data, environment, mirror, prelude::Prelude, send_inputs::send_inputs,
    template::Template,
};
use crate::{Error, Packages, ScriptFile, outputs::baseline_script, quote::sh, session::Lane};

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
        let check =
            sh!("has_snapshot {} {} || {{ echo stale; exit; }}\n", mirror, context.snapshot.id());
        if copy_to_member(context, &check, &template, packages).await? {
            return Ok(template);
        }
    }

    let _lock = member.machine().locks().exclusive(mirror).await;
    mirror::sync(context, mirror).await.map_err(|error| error.during("copying the project"))?;
    let mut environment = None;
    if let Some(recipe) = packages.recipe() {
        environment = environment::install(context, recipe, &template).await?;
        template.environment = environment.as_ref().map(|it| it.folder.clone());
    }
    data::provide(context, packages, environment.as_ref(), &mut template).await?;
    let template = build::build(context, packages, environment.as_ref(), template).await?;
    copy_to_member(context, "", &template, packages).await?;
    Ok(template)
}

/// Returns false if the shell text `check` found the template stale.
async fn copy_to_member(
    context: Context<'_>,
    check: &str,
    template: &Template,
    packages: &Packages,
) -> Result<bool, Error> {
    let Context { member, request, .. } = context;
    let mut script = check.to_owned();
    script += &member.create_parent_script();
    script += &sh!("claim_member {}\n", member.path());
    script += &template.copy_script(member.facts(), member.path(), Some(context.snapshot.id()));
    script += &member_files(context, template, packages);
    // The baseline comes last, so that the inputs do not count as the job's own outputs.
    let baseline = baseline_script(request.spec);
    let finish = sh!("cd {}\n", member.path()) + &baseline + "write_in_place ready ''";
    if request.inputs.is_empty() {
        script += &finish;
    }
    let reply = context.run(Lane::Slow, &script).await;
    let reply = reply.map_err(|error| error.during("copying the project"))?;
    if reply.is_empty() && !request.inputs.is_empty() {
        send_inputs(context, template, member.path()).await?;
        context.run(Lane::Slow, &finish).await?;
    }
    Ok(reply.trim() != "stale")
}

/// Returns shell text that writes the member's scripts and markers.
fn member_files(context: Context, template: &Template, packages: &Packages) -> String {
    let Context { member, request, .. } = context;
    let prelude = Prelude::within(context, packages, template);
    let caches = [member.facts().kit.as_str()].into_iter().chain(template.caches());
    let mut script = sh!(
        "cd {}; [ -z \"$begun\" ] || write_in_place begun \"$begun\n\"; write_in_place uses {}; write_in_place prelude {}; write_in_place enter {}\n",
        member.path(),
        caches.map(|folder| format!("{folder}\n")).join(""),
        prelude.script(member.path()),
        prelude.enter_script(),
    );
    for role in request.spec.given_roles() {
        let commands = [&role.command].into_iter().chain(&role.resume_command);
        for file in commands.filter_map(|command| ScriptFile::of(command)) {
            script += &sh!("write_in_place {} {}\n", file.name(), file.text());
        }
    }
    if request.waits_for_host {
        script += "write_in_place waits ''\n";
    }
    script
}
