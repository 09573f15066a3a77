//! `down --all` finds and destroys a user's machines by their labels, without using records.

use std::{collections::HashMap, env, time::Duration};

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use futures::future::join_all;
use itertools::Itertools;
use schedhost_core::{CloudCall, CloudReply, Fault, Instance, InstanceStatus, Listing};
use schedhost_runtime::{Adapter, LabelPrefix};
use tokio::time::{Instant, sleep};

use crate::{
    args::renting::Down,
    clouds::{Clouds, builtin_clouds},
    output::terminal::{self, sanitize, say, warn},
    plugin_lookup::PluginLookup,
    project::{Folder, Project},
};

const LIST_TRIES: u32 = 4;
const DESTROY_TIMEOUT: Duration = Duration::from_secs(600);

/// A search of some clouds for one owner's machines.
pub struct LabelSearch {
    clouds: Clouds,
    owner: LabelPrefix,
    /// Whether every built-in cloud is tried, because none was named or configured. A cloud that
    /// has no key is not contacted.
    tries_all_builtins: bool,
    /// The labels of the machines that the user has agreed to destroy. This is `None` with `--yes`.
    approved: Option<Vec<String>>,
}

impl LabelSearch {
    pub fn new(folder: &Folder, args: &Down) -> Result<Self> {
        let project = Project::load(folder)?;
        let owner = args.owner.clone().map_or_else(LabelPrefix::current, Ok)?;
        let used = project.config.jobs.values().flat_map(|job| job.clouds());
        let mut names = args.clouds.iter().chain(used).cloned().collect_vec();
        let tries_all_builtins = names.is_empty() && project.config.clouds.is_empty();
        names.extend(builtin_clouds().filter(|_| tries_all_builtins).map(String::from));
        let clouds = Clouds::open(&PluginLookup::new(&project)?, &names)?;
        Ok(Self { clouds, owner, tries_all_builtins, approved: (!args.yes).then(Vec::new) })
    }

    /// Asks whether to destroy the machines with these labels, and all the owner's machines that
    /// the clouds list now.
    pub async fn ask_first(&mut self, mut labels: Vec<String>) -> Result<()> {
        for adapter in self.clouds.adapters() {
            // A cloud that cannot be listed is reported later, by `destroy`.
            let Ok(listing) = list(adapter).await else { continue };
            let own = by_owner(listing.instances).remove(&self.owner).unwrap_or_default();
            labels.extend(own.into_iter().map(|instance| instance.label));
        }
        let labels = labels.into_iter().unique().collect_vec();
        confirm(&labels)?;
        self.approved = Some(labels);
        Ok(())
    }

    /// Destroys the owner's machines. Returns whether it is certain that nothing is left.
    pub async fn destroy(self) -> Result<bool> {
        let mut ours = Vec::new();
        let mut searched = Vec::new();
        let mut is_certain = true;
        for (name, (spec, adapter)) in &self.clouds.0 {
            let Listing { instances, gaps } = match list(adapter).await {
                Ok(listing) => listing,
                Err(fault) => {
                    let has_no_account = matches!(fault, Fault::Denied(_)) && !has_key(adapter);
                    is_certain &= self.tries_all_builtins && has_no_account;
                    warn(sanitize(&format!("cannot list the machines on {name}: {fault}")));
                    continue;
                }
            };
            if !gaps.is_empty() {
                is_certain = false;
                warn(sanitize(&format!("{name} could not list {}", gaps.join(", "))));
            }
            searched.push(name);
            let mut by_owner = by_owner(instances);
            let own = by_owner.remove(&self.owner).into_iter().flatten();
            ours.extend(own.map(|instance| (name, spec.rules.poll, adapter, instance)));
            for (other, theirs) in by_owner {
                let count = theirs.len();
                say(format_args!(
                    "On {name}, {count} of owner {other} stay; `--owner {other}` ends them."
                ));
            }
        }
        ensure!(!searched.is_empty(), "no cloud's machines could be listed");

        if let Some(approved) = &self.approved {
            // A machine may have been rented since the question was asked.
            let labels = ours.iter().map(|(.., instance)| instance.label.clone());
            confirm(&labels.filter(|label| !approved.contains(label)).collect_vec())?;
        }
        let destroyed = ours.iter().map(async |(name, poll, adapter, instance)| {
            let machine = sanitize(&format!("{} ({}) on {name}", instance.label, instance.id));
            (destroy(adapter, instance, *poll).await)
                .inspect(|()| say(format_args!("Destroyed {machine}.")))
                .inspect_err(|why| warn(format_args!("destroy {machine} by hand: {why}")))
                .is_ok()
        });
        let is_clear = join_all(destroyed).await.into_iter().all(|is_gone| is_gone) && is_certain;
        if is_clear {
            let clouds = searched.iter().join(", ");
            say(format_args!("Owner {} has nothing left on {clouds}.", self.owner));
        }
        Ok(is_clear)
    }
}

/// Fails unless the user agrees, on a terminal, to destroy the machines with these labels.
pub fn confirm(labels: &[String]) -> Result<()> {
    if labels.is_empty() {
        return Ok(());
    }
    for label in labels {
        say(sanitize(label));
    }
    ensure!(
        terminal::is_interactive(),
        "this would destroy the machines listed above, whichever project is using them; \
         add --yes to do that"
    );
    let question = "Destroy these, with all that is on them?";
    ensure!(Confirm::new().with_prompt(question).interact()?, "they were not destroyed");
    Ok(())
}

/// Groups by owner the machines that still exist and have a schedhost label.
fn by_owner(instances: Vec<Instance>) -> HashMap<LabelPrefix, Vec<Instance>> {
    let present = instances.into_iter().filter(|instance| instance.status != InstanceStatus::Gone);
    present
        .filter_map(|instance| Some((LabelPrefix::of_label(&instance.label)?, instance)))
        .into_group_map()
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
            other => {
                return Err(other
                    .err()
                    .unwrap_or(Fault::Unknown("the adapter returned no list".into())));
            }
        }
    }
}

/// Destroys an instance, and returns once the provider confirms that it is gone.
async fn destroy(adapter: &Adapter, instance: &Instance, poll: Duration) -> Result<()> {
    let began = Instant::now();
    let mut handle = instance.handle.clone();
    let mut pause = poll / 16;
    loop {
        let round = async {
            adapter.call(CloudCall::Destroy { handle: handle.clone() }).await?;
            adapter.call(CloudCall::Poll { handle: handle.clone() }).await
        };
        let is_late = began.elapsed() > DESTROY_TIMEOUT;
        match round.await {
            Ok(CloudReply::Instance(seen)) if seen.status == InstanceStatus::Gone => return Ok(()),
            Err(fault) if is_late || matches!(fault, Fault::Denied(_) | Fault::Invalid(_)) => {
                bail!(sanitize(&fault.to_string()))
            }
            _ if is_late => bail!("its provider still shows it"),
            Ok(CloudReply::Instance(seen)) => handle = seen.handle,
            _ => {}
        }
        sleep(pause).await;
        pause = poll.min(pause * 2);
    }
}
