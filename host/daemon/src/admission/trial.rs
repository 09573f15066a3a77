//! Estimates what some jobs would rent. It runs the real acquisition policy with the real offers,
//! on a temporary scheduler whose orders are never sent.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use schedhost_core::{
    Accounts, Budget, CloudCall, CloudReply, CloudRequest, Fault, Input, JobSpec, Scheduler,
    Submission,
};
use schedhost_runtime::{Cloud, Plugins, Policy, QuoteInputs, now};
use schedhost_sandbox::AcquisitionPlugin;
use tokio::{task::block_in_place, time::sleep};

use super::plan::Plan;

/// The pauses before a search that failed is tried again.
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(6)];

pub(super) async fn run_trial(
    specs: Vec<JobSpec>,
    inputs: QuoteInputs,
    plugins: &Plugins,
) -> Result<Plan> {
    let QuoteInputs { clouds, policy, accounts } = inputs;
    let Accounts { budget, spent, .. } = accounts;
    let mut scheduler = Scheduler::new(now(), 0);
    for (name, cloud) in &clouds {
        scheduler.open_cloud(name, cloud.rules);
    }
    let total = budget.total.map(|total| (total - spent).max(0.0));
    scheduler.set_budget(Budget { total, ..budget });
    let submission = Submission { specs: specs.clone(), max_parallel: None, after: Vec::new() };
    let ids = scheduler.submit(vec![submission], |_| None);

    let start = |scheduler| Policy::start(&plugins.load(&policy)?, &policy, scheduler);
    let mut acquisition_policy: AcquisitionPlugin = block_in_place(|| start(&mut scheduler))?;
    let mut rentals = BTreeMap::new();
    let mut obstacles = BTreeMap::new();
    let mut busy_clouds = BTreeMap::<String, String>::new();
    loop {
        block_in_place(|| acquisition_policy.exchange_until_idle(&policy.name, &mut scheduler))?;
        let effects = scheduler.take_effects();
        rentals.extend(effects.rentals.into_iter().map(|rental| (rental.id, rental)));
        let ended =
            effects.jobs.into_iter().filter_map(|job| Some((job.id, job.ending?.reason_text()?)));
        obstacles.extend(ended);
        let mut has_searched = false;
        for CloudRequest { cloud, subject, call } in effects.requests {
            if let (CloudCall::Offers(_), Some(known)) = (&call, clouds.get(&cloud)) {
                // A cloud that stayed busy throughout one search is not sent the others.
                let answer = match busy_clouds.get(&cloud) {
                    Some(why) => Err(Fault::Busy(why.clone())),
                    None => search(known, call).await,
                };
                if let Err(Fault::Busy(why)) = &answer {
                    busy_clouds.insert(cloud.clone(), why.clone());
                }
                scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
                has_searched = true;
            }
        }
        if !has_searched {
            break;
        }
    }
    let mut obstacle_of_each_job = Vec::new();
    for id in ids {
        let no_offer = scheduler.why_no_offer(id);
        let no_offer = no_offer.map(|why| format!("no offer is suitable; {why}"));
        obstacle_of_each_job.push(obstacles.remove(&id).or(no_offer));
    }
    Ok(Plan {
        specs,
        rules: clouds.iter().map(|(name, cloud)| (name.clone(), cloud.rules)).collect(),
        rentals: rentals.into_values().collect(),
        obstacles: obstacle_of_each_job,
        busy_clouds,
        budget,
        spent,
    })
}

async fn search(cloud: &Cloud, call: CloudCall) -> Result<CloudReply, Fault> {
    let mut pauses = RETRY_DELAYS.into_iter();
    loop {
        match (cloud.adapter.call(call.clone()).await, &call) {
            (Err(Fault::Busy(_) | Fault::Unknown(_)), _) if let Some(pause) = pauses.next() => {
                sleep(pause).await;
            }
            (Ok(CloudReply::Offers(offers)), CloudCall::Offers(query)) => {
                cloud.cache_offers(query.clone(), offers.clone());
                return Ok(CloudReply::Offers(offers));
            }
            (answer, _) => return answer,
        }
    }
}
