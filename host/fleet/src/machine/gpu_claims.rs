//! Keeps the members' GPUs claimed on their machine, where other schedulers see the claims.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use schedhost_protocol::{
    gpu_claims::{CLAIM_TIMEOUT, ClaimGpus, ForeignClaim, ReleaseGpus},
    process::Spawn,
};
use tokio::time::sleep;

use crate::{
    Error, ErrorKind, error::TryError, link::Link, probe::gpu_users::describe_claim,
    session::Session,
};

/// The claims of the members that have not been stopped, by each member's mark.
#[derive(Default)]
pub(crate) struct GpuClaims(Mutex<BTreeMap<u64, ClaimGpus>>);

impl GpuClaims {
    /// Makes a claim, and keeps it until it is released.
    pub async fn take(&self, link: &Link, request: ClaimGpus) -> Result<(), Error> {
        self.claims().insert(request.member.mark, request.clone());
        let conflict = link.call(request.clone()).await?;
        check(&request, conflict)
    }

    /// Starts a process. A claim may be lost with its connection, so the member's claim is first
    /// repeated on the very connection that starts the process.
    pub async fn spawn_with_claim(&self, link: &Link, spawn: Spawn) -> Result<(), Error> {
        let claim = self.claims().get(&spawn.member.mark).cloned();
        let Some(claim) = &claim else { return link.call(spawn).await };
        let spawn = &spawn;
        let claim_and_spawn = |session: Arc<Session>| async move {
            match session.call(claim.clone()).await {
                Ok(conflict) => check(claim, conflict)?,
                // The user was warned of this when the member was prepared.
                Err(TryError::Failed(_)) => {}
                Err(lost) => return Err(lost),
            }
            session.call(spawn.clone()).await
        };
        link.retry_on_reconnect(claim_and_spawn).await
    }

    pub async fn release(&self, link: &Link, mark: u64) {
        let was_claimed = self.claims().remove(&mark).is_some();
        if was_claimed {
            // If this fails, the claim ends because it is not renewed.
            link.call(ReleaseGpus(mark)).await.ok();
        }
    }

    /// Repeats all claims on a new connection, and renews them for as long as it lasts. A member
    /// that has lost its GPU meanwhile finds that out when it starts.
    pub async fn keep_renewing(&self, session: &Session) -> Infallible {
        loop {
            let claims: Vec<_> = self.claims().values().cloned().collect();
            for claim in claims {
                session.call(claim).await.ok();
            }
            sleep(CLAIM_TIMEOUT / 4).await;
        }
    }

    fn claims(&self) -> MutexGuard<'_, BTreeMap<u64, ClaimGpus>> {
        self.0.lock()
    }
}

fn check(request: &ClaimGpus, conflict: Option<ForeignClaim>) -> Result<(), Error> {
    let Some(conflict) = conflict else { return Ok(()) };
    if !request.gpus.contains(&conflict.gpu) {
        return Err(Error::invalid_reply("the machine refused a GPU that was not asked for"));
    }
    let index = conflict.gpu.index;
    let owner = describe_claim(&conflict);
    let message = format!("GPU {index} is in use by {owner}");
    Err(Error::new(ErrorKind::GpuTaken { index, owner }, message))
}
