//! Making a member ready on its machine.

use std::collections::BTreeMap;

use schedhost_core::{Input, Level, OnLoss, Phase, Site};
use schedhost_fleet::Preparation;

use super::Duty;
use crate::now;

impl Duty {
    pub async fn prepare(self) {
        let began = now();
        let prepare = async {
            let logs = self.create_log_folder()?;
            let preparation = Preparation {
                spec: &self.job.spec,
                vault: &self.services.vault,
                variables: self.variables(),
                devices: &self.member.placement.devices,
                secrets: &self.all_secrets().await,
                waits_for_host: self.waits_for_host(),
                logs: &logs,
                doing: &|activity| {
                    self.note(Level::Info, format!("{}: {activity}", self.machine.name()))
                },
            };
            let workspace = self.workspace().await;
            let site = workspace.prepare(&preparation).await?;
            anyhow::Ok(Site { restored: self.restore_checkpoint(&workspace).await?, ..site })
        };
        let outcome = prepare.await;
        self.span(Phase::Setup, None, began, now());
        match outcome {
            Ok(site) => self.services.input(Input::Prepared(self.member.id, site)),
            Err(error) => self.fault(&error),
        }
    }

    /// Weights and checkpoints come through the host. A follower counts only if stopping its
    /// machine would cost the job nothing.
    fn waits_for_host(&self) -> bool {
        let role = self.job.spec.role_of(self.member.slot());
        self.job.spec.local_sgd.is_some()
            || role.is_some_and(|role| role.follows_checkpoint && role.on_loss == OnLoss::Replace)
    }

    fn variables(&self) -> BTreeMap<String, String> {
        let (spec, placement) = (&self.job.spec, &self.member.placement);
        let mut variables = vec![
            ("SCHEDHOST_JOB_ID", self.job.id.to_string()),
            ("SCHEDHOST_JOB_NAME", spec.name.clone()),
            ("SCHEDHOST_ATTEMPT", self.member.attempt.to_string()),
            ("SCHEDHOST_MACHINE", placement.machine.clone()),
            ("SCHEDHOST_RANK", placement.slot.to_string()),
            ("SCHEDHOST_WORLD_SIZE", spec.slot_count().to_string()),
        ];
        if let Some((role, index)) = spec.seat_of(placement.slot) {
            variables.push(("SCHEDHOST_ROLE", role.name.clone()));
            variables.push(("SCHEDHOST_ROLE_INDEX", index.to_string()));
            variables.push(("SCHEDHOST_ROLE_SIZE", role.slots.to_string()));
        }
        variables.extend(spec.local_sgd.map(|sgd| ("SCHEDHOST_ROUNDS", sgd.rounds.to_string())));
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
