//! Holds the GPU claims of one connection's members, and tells the host of other schedulers' claims.

use std::{
    collections::BTreeMap,
    env,
    sync::{Arc, LazyLock, Mutex, Once},
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Event,
    gpu_claims::{CLAIM_TIMEOUT, ClaimGpus, ForeignClaim, Gpu, ReleaseGpus, WatchGpuClaims},
    process::Member,
};

use super::{
    folder::{self, ClaimRequest, GpuClaim, HeldClaim, Outcome},
    location::Location,
};
use crate::{
    failure::{Result, lock},
    process::{record, table},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// These two limits keep the event within one frame.
const MAX_REPORTED_GPUS: usize = 256;
const MAX_FIELD_CHARS: usize = 100;

static LOCATION: LazyLock<Location> = LazyLock::new(Location::of_this_machine);

pub struct ClaimKeeper {
    send: Box<dyn Fn(Event) + Send + Sync>,
    /// The last list that was sent. The lock is held during a check, so that events keep their order.
    last_sent: Mutex<Vec<ForeignClaim>>,
    start: Once,
    /// Each member's claim by the member's mark, with the time when the host last spoke of it.
    members: Mutex<BTreeMap<u64, (Instant, MemberClaim)>>,
}

enum MemberClaim {
    Held(Box<ClaimRequest>, HeldClaim),
    /// This is remembered for a while, because a release may overtake a renewal.
    Released,
}

impl ClaimKeeper {
    pub fn new(send: Box<dyn Fn(Event) + Send + Sync>) -> Arc<Self> {
        Arc::new(Self {
            send,
            last_sent: Mutex::default(),
            start: Once::new(),
            members: Mutex::default(),
        })
    }

    pub fn claim(&self, request: ClaimGpus) -> Result<Option<ForeignClaim>> {
        let ClaimGpus { member, scheduler_id, job, gpus, ignores_others } = request;
        let mut members = lock(&self.members);
        if let Some((renewed, known)) = members.get_mut(&member.mark) {
            *renewed = Instant::now();
            match known {
                MemberClaim::Held(_, held) if !held.exists() => {}
                MemberClaim::Held(..) | MemberClaim::Released => return Ok(None),
            }
        }
        let boot_id = table::boot_id().to_owned();
        let request = ClaimRequest {
            location: LOCATION.clone(),
            claim: GpuClaim { scheduler_id, boot_id, job, user: user_name(), gpus },
            // A member that has started is on its GPUs, whoever else has claimed them since.
            ignores_others: ignores_others || has_started(&member),
        };
        match folder::take(&request)? {
            Outcome::Held(held) => {
                let claim = MemberClaim::Held(Box::new(request), held);
                members.insert(member.mark, (Instant::now(), claim));
                Ok(None)
            }
            Outcome::Refused(conflict) => {
                members.remove(&member.mark);
                Ok(Some(shorten(conflict)))
            }
        }
    }

    pub fn release(&self, ReleaseGpus(mark): ReleaseGpus) -> Result {
        lock(&self.members).insert(mark, (Instant::now(), MemberClaim::Released));
        Ok(())
    }

    /// Returns what a supervisor needs to hold the member's claim too, if the member has one.
    pub fn request_of(&self, member: &Member) -> Option<ClaimRequest> {
        match lock(&self.members).get(&member.mark)? {
            (_, MemberClaim::Held(request, _)) => Some(ClaimRequest::clone(request)),
            (_, MemberClaim::Released) => None,
        }
    }

    /// Sends the list of other schedulers' claims now, and from then on whenever it changes.
    pub fn watch(self: &Arc<Self>, WatchGpuClaims { scheduler_id }: WatchGpuClaims) -> Result {
        self.check(&scheduler_id, true);
        self.start.call_once(|| {
            let keeper = self.clone();
            thread::spawn(move || keeper.keep_checking(&scheduler_id));
        });
        Ok(())
    }

    fn keep_checking(&self, scheduler_id: &str) {
        // A host that reads nothing blocks the sending, so another thread ends the claims.
        thread::scope(|scope| {
            scope.spawn(|| {
                loop {
                    thread::sleep(CLAIM_TIMEOUT / 10);
                    lock(&self.members).retain(|_, (renewed, _)| renewed.elapsed() < CLAIM_TIMEOUT);
                }
            });
            loop {
                thread::sleep(CHECK_INTERVAL);
                self.check(scheduler_id, false);
            }
        })
    }

    fn check(&self, scheduler_id: &str, is_requested: bool) {
        let mut last_sent = lock(&self.last_sent);
        let claims = list_foreign_claims(scheduler_id);
        if is_requested || claims != *last_sent {
            (self.send)(Event::GpuClaims(claims.clone()));
            *last_sent = claims;
        }
    }
}

/// Returns one claim for each GPU that other schedulers hold.
fn list_foreign_claims(scheduler_id: &str) -> Vec<ForeignClaim> {
    let mut by_gpu = BTreeMap::new();
    for claim in folder::list(&LOCATION).iter().filter(|it| it.scheduler_id != scheduler_id) {
        for gpu in &claim.gpus {
            let user = claim.user.clone();
            let foreign = ForeignClaim { gpu: gpu.clone(), job: claim.job, user };
            by_gpu.insert((gpu.index, gpu.uuid.clone()), shorten(foreign));
        }
    }
    by_gpu.into_values().take(MAX_REPORTED_GPUS).collect()
}

fn shorten(ForeignClaim { gpu, job, user }: ForeignClaim) -> ForeignClaim {
    let cut = |text: String| text.chars().take(MAX_FIELD_CHARS).collect::<String>();
    ForeignClaim { gpu: Gpu { uuid: gpu.uuid.map(cut), ..gpu }, job, user: cut(user) }
}

fn has_started(member: &Member) -> bool {
    record::Claim::read(&member.folder.join("0")).is_some_and(|claim| claim.mark == member.mark)
}

/// A static binary cannot use the machine's name services, so this relies on the login's variable.
fn user_name() -> String {
    env::var("USER").unwrap_or_else(|_| rustix::process::geteuid().as_raw().to_string())
}
