//! `down --all`: finding and destroying a user's machines by their labels, with no records.

use std::{env, time::Duration};

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use futures::future::join_all;
use itertools::Itertools;
use schedhost_core::{CloudCall, CloudReply, Fault, Instance, InstanceStatus, Listing};
use schedhost_runtime::{Adapter, Owner};
use tokio::time::{Instant, sleep};

use crate::{
    args::renting::Down,
    clouds::{Clouds, builtin_clouds},
    output::terminal::{self, inert, say, warn},
    plugin_lookup::Lookup,
    project::{Folder, Project},
};

const LIST_TRIES: u32 = 4;
const DESTROY_PATIENCE: Duration = Duration::from_secs(600);

/// Says whether it is certain that nothing is left.
pub async fn destroy_by_label(folder: &Folder, args: &Down) -> Result<bool> {
    let project = Project::load(folder)?;
    let owner = args.owner.clone().map_or_else(Owner::current, Ok)?;
    let used = project.config.jobs.values().flat_map(|job| &job.cloud.0);
    let mut names = args.clouds.iter().chain(used).cloned().collect_vec();
    // With nothing to go by, each built-in is tried; one that has no key is not contacted.
    let is_guess = names.is_empty() && project.config.clouds.is_empty();
    names.extend(builtin_clouds().filter(|_| is_guess).map(String::from));
    let clouds = Clouds::open(&Lookup::new(&project)?, &names)?;

    let (mut ours, mut is_certain, mut looked) = (Vec::new(), true, Vec::new());
    for (name, (spec, adapter)) in &clouds.0 {
        let Listing { instances, gaps } = match list(adapter).await {
            Ok(listing) => listing,
            Err(fault) => {
                is_certain &= is_guess && matches!(fault, Fault::Denied(_)) && !has_key(adapter);
                warn(inert(&format!("cannot look on {name}: {fault}")));
                continue;
            }
        };
        if !gaps.is_empty() {
            is_certain = false;
            warn(inert(&format!("{name} could not list {}", gaps.join(", "))));
        }
        looked.push(name);
        let present = instances.into_iter().filter(|i| i.status != InstanceStatus::Gone);
        let mut by_owner = present.into_group_map_by(|instance| Owner::of_label(&instance.label));
        let own = by_owner.remove(&Some(owner.clone())).into_iter().flatten();
        ours.extend(own.map(|instance| (name, spec.rules.poll, adapter, instance)));
        for (other, theirs) in by_owner.into_iter().filter_map(|(o, theirs)| Some((o?, theirs))) {
            let count = theirs.len();
            say(format_args!(
                "On {name}, {count} of owner {other} stay; `--owner {other}` ends them."
            ));
        }
    }
    ensure!(!looked.is_empty(), "no cloud could be looked at");

    if !ours.is_empty() && !args.yes && terminal::is_interactive() {
        ours.iter()
            .for_each(|(name, .., i)| say(inert(&format!("{name}: {} ({})", i.label, i.id))));
        let question = "Destroy these, with all that is on them?";
        ensure!(Confirm::new().with_prompt(question).interact()?, "nothing was destroyed");
    }
    let destroyed = ours.iter().map(async |(name, poll, adapter, instance)| {
        let machine = inert(&format!("{} ({}) on {name}", instance.label, instance.id));
        (destroy(adapter, instance, *poll).await)
            .inspect(|()| say(format_args!("Destroyed {machine}.")))
            .inspect_err(|why| warn(format_args!("destroy {machine} by hand: {why}")))
            .is_ok()
    });
    let is_clear = join_all(destroyed).await.into_iter().all(|is_gone| is_gone) && is_certain;
    if is_clear {
        say(format_args!("Owner {owner} has nothing left on {}.", looked.iter().join(", ")));
    }
    Ok(is_clear)
}

fn has_key(adapter: &Adapter) -> bool {
    !adapter.credential_files().is_empty()
        || adapter.credential_variables().iter().any(|name| env::var_os(name).is_some())
}

pub(super) async fn list(adapter: &Adapter) -> Result<Listing, Fault> {
    let mut tries = 0;
    loop {
        tries += 1;
        match adapter.call(CloudCall::List).await {
            Ok(CloudReply::Listing(listing)) => return Ok(listing),
            Err(Fault::Busy(_) | Fault::Unknown(_)) if tries < LIST_TRIES => {
                sleep(Duration::from_secs(tries.into())).await;
            }
            other => return Err(other.err().unwrap_or(Fault::Unknown("it gave no list".into()))),
        }
    }
}

/// Returns once the provider confirms.
async fn destroy(adapter: &Adapter, instance: &Instance, poll: Duration) -> Result<()> {
    let (began, mut handle, mut pause) = (Instant::now(), instance.handle.clone(), poll / 16);
    loop {
        let round = async {
            adapter.call(CloudCall::Destroy { handle: handle.clone() }).await?;
            adapter.call(CloudCall::Poll { handle: handle.clone() }).await
        };
        let is_late = began.elapsed() > DESTROY_PATIENCE;
        match round.await {
            Ok(CloudReply::Instance(seen)) if seen.status == InstanceStatus::Gone => return Ok(()),
            Err(fault) if is_late || matches!(fault, Fault::Denied(_) | Fault::Invalid(_)) => {
                bail!(inert(&fault.to_string()))
            }
            _ if is_late => bail!("its provider still shows it"),
            Ok(CloudReply::Instance(seen)) => handle = seen.handle,
            _ => {}
        }
        sleep(pause).await;
        pause = poll.min(pause * 2);
    }
}
