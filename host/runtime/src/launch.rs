//! Asking the launchers for a plan, and checking that its members can reach each other.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use schedhost_core::{Allocation, Plan, Seat, Timestamp};
use schedhost_fleet::{Logs, Machine, Peer, Workspace, check_peers};
use schedhost_sandbox::Launcher;

use crate::{Plugins, engine::Services};

/// Runs the job's launchers, innermost first.
pub fn plan(plugins: &Plugins, mut allocation: Allocation, run_id: &str) -> Result<Plan> {
    let Allocation { spec, seats, peers, .. } = &mut allocation;
    if seats.iter().chain(&*peers).map(|seat| &seat.placement.machine).all_equal() {
        // A member that comes later may be elsewhere, and must be told the same addresses.
        let may_spread = spec.takes_late_members() && spec.local_sgd.is_none();
        for Seat { site, .. } in seats.iter_mut().chain(peers) {
            if !may_spread || site.address.is_none() {
                (site.address, site.interface) = (Some("127.0.0.1".into()), None);
            }
        }
    }
    allocation.spec.launchers.iter().try_fold(Plan::default(), |plan, launcher| {
        let launcher = Launcher::start(&plugins.load(launcher)?, &launcher.settings)?;
        Ok(launcher.revise(&allocation, run_id, plan)?)
    })
}

pub(crate) async fn plan_and_check(
    services: &Services,
    allocation: Allocation,
    submitted: Timestamp,
    machines: BTreeMap<String, Arc<Machine>>,
) -> Result<Plan> {
    let identity = format!(
        "{}/{}/{}/{}",
        services.installation, allocation.job, submitted.0, allocation.attempt
    );
    let run_id = blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned();
    let (plugins, seats, token) =
        (services.plugins.clone(), allocation.seats.clone(), run_id.clone());
    let plan = tokio::task::spawn_blocking(move || plan(&plugins, allocation, &run_id)).await??;
    if !plan.needs_peers || machines.len() < 2 {
        return Ok(plan);
    }
    let mut peers = Vec::new();
    for (name, machine) in machines {
        if let Some(seat) = seats.iter().find(|seat| seat.placement.machine == name)
            && let (Some(address), Some(&port)) =
                (seat.site.address.clone(), seat.site.ports.last())
        {
            let logs = Logs::at(
                &services.state.job(seat.member.job).member_logs(seat.member).join("peers"),
            );
            peers.push(Peer {
                workspace: Workspace::open(machine, seat.member, submitted).await,
                address,
                port,
                logs,
            });
        }
    }
    check_peers(&peers, &token).await?;
    Ok(plan)
}
