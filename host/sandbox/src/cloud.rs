//! Cloud adapters.

mod answers;
mod visit;

use std::{sync::Arc, time::Duration};

use schedhost_core::{
    CloudCall, CloudReply, Fault, Purchase, Query, Timestamp,
    access::{Access, CloudIo},
};
use serde_json::{Map, Value};
pub(crate) use visit::{CallState, TimedOut};

use crate::{Error, Plugin, Problem, bindings::cloud as wit, guest::Guest};

/// How long a whole call may take, with all its waiting.
const CALL_TIME: Duration = Duration::from_secs(5 * 60);
/// An order may have to pull and build an image first.
const CREATE_TIME: Duration = Duration::from_secs(30 * 60);

/// A configured cloud adapter.
pub struct Cloud {
    guest: Guest<wit::CloudPlugin>,
    wall_time: Option<Duration>,
}

/// What is true of a provider, given the adapter's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub access: Access,
    pub peers: bool,
}

/// What the host adds to a [`CloudCall`].
#[derive(Clone, Debug, Default)]
pub struct CallParams {
    pub now: Timestamp,
    pub public_key: String,
    /// For `Create` alone, as is the watchdog.
    pub request_id: String,
    pub watchdog: String,
}

/// A call in which the adapter itself went wrong.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Breakdown {
    pub error: Error,
    /// Whether a request may have been heard, or a program run.
    pub has_sent: bool,
}

impl From<Breakdown> for Fault {
    fn from(Breakdown { error, has_sent }: Breakdown) -> Self {
        if has_sent { Self::Unknown(error.to_string()) } else { Self::Busy(error.to_string()) }
    }
}

/// The adapter's own answer, or why the host cannot use it.
type Answer = Result<Result<CloudReply, String>, wit::Fault>;

impl Cloud {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { guest: Guest::start(plugin, settings)?, wall_time: None })
    }

    /// Sets the limit on a whole call, in place of the usual one.
    #[must_use]
    pub fn within(self, wall_time: Duration) -> Self {
        Self { wall_time: Some(wall_time), ..self }
    }

    pub fn terms(&mut self) -> Result<Terms, Error> {
        let wit::Terms { access, peers } =
            self.guest.call(|world, store| world.schedhost_plugin_cloud().call_get_terms(store))?;
        let access = answers::access(access).map_err(|why| self.nonsense(why))?;
        Ok(Terms { access, peers })
    }

    /// Gives the adapter's answer, checked. One instance serves one call.
    pub fn call(
        mut self,
        cloud_io: Arc<dyn CloudIo>,
        call: &CloudCall,
        particulars: &CallParams,
    ) -> Result<Result<CloudReply, Fault>, Breakdown> {
        let usual = if matches!(call, CloudCall::Create(_)) { CREATE_TIME } else { CALL_TIME };
        let own_time = self.guest.plugin.limits.call_time;
        let visit = CallState::new(cloud_io, own_time, self.wall_time.unwrap_or(usual));
        let mut has_sent = false;
        let answer = self.guest.call(|world, store| {
            visit.begin(store);
            let answer = ask(world.schedhost_plugin_cloud(), store, call, particulars);
            has_sent = store.data_mut().visit.take().is_some_and(|visit| visit.has_sent);
            answer
        });
        match answer.map_err(|error| Breakdown { error, has_sent })? {
            Ok(Ok(reply)) => Ok(Ok(reply)),
            Ok(Err(why)) => Err(Breakdown { error: self.nonsense(why), has_sent }),
            Err(fault) => Ok(Err(answers::fault(fault))),
        }
    }

    fn nonsense(&self, why: String) -> Error {
        self.guest.plugin.error(Problem::Nonsense(why))
    }
}

fn ask(
    cloud: &wit::Guest,
    store: &mut wasmtime::Store<crate::guest::Context>,
    call: &CloudCall,
    particulars: &CallParams,
) -> wasmtime::Result<Answer> {
    let instance = |given| answers::instance(given).map(Box::new).map(CloudReply::Instance);
    let done = |()| Ok(CloudReply::Done);
    Ok(match call {
        CloudCall::Offers(wanted) => (cloud.call_offers(store, &query(wanted))?)
            .map(|offers| answers::offers(offers).map(CloudReply::Offers)),
        CloudCall::Create(purchase) => {
            cloud.call_create(store, &order(purchase, particulars))?.map(instance)
        }
        CloudCall::Poll { handle } => {
            cloud.call_poll(store, handle, &particulars.public_key)?.map(instance)
        }
        CloudCall::List => {
            cloud.call_list(store)?.map(|all| answers::listing(all).map(CloudReply::Listing))
        }
        CloudCall::Start { handle, expiry } => {
            cloud.call_start(store, handle, particulars.now.0, expiry.map(|time| time.0))?.map(done)
        }
        CloudCall::Destroy { handle } => cloud.call_destroy(store, handle)?.map(done),
    })
}

fn query(query: &Query) -> wit::Query {
    let Query {
        needs,
        requirements,
        min_reliability,
        min_bandwidth,
        inbound_gb,
        outbound_gb,
        machines,
    } = query;
    let figures = [
        ("inbound-gb", *inbound_gb),
        ("outbound-gb", *outbound_gb),
        ("machines", (*machines).into()),
    ];
    let figures = figures.into_iter().filter(|(_, figure)| *figure > 0);
    wit::Query {
        cpus: needs.cpus,
        memory_mib: needs.memory_mib,
        gpus: needs.gpus,
        gpu_model: needs.gpu_model.clone(),
        vram_mib: needs.vram_mib,
        disk_gb: requirements.disk_gb,
        cuda: requirements.cuda,
        spot: requirements.spot,
        max_price: requirements.max_price,
        min_reliability: *min_reliability,
        min_bandwidth: *min_bandwidth,
        labels: figures.map(|(name, figure)| (name.into(), figure.to_string())).collect(),
    }
}

fn order(purchase: &Purchase, particulars: &CallParams) -> wit::Order {
    wit::Order {
        offer: (&purchase.offer).into(),
        label: purchase.label.clone(),
        request_id: particulars.request_id.clone(),
        price: purchase.price,
        image: purchase.image.clone(),
        public_key: particulars.public_key.clone(),
        now: particulars.now.0,
        expiry: purchase.expiry.map(|time| time.0),
        watchdog: particulars.watchdog.clone(),
        labels: Vec::new(),
    }
}
