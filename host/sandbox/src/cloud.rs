//! Runs cloud adapters, and converts the calls to them into WIT types.

mod validate;

use std::{sync::Arc, time::Duration};

use schedhost_core::{
    CloudCall, CloudReply, Fault, Purchase, Query, Timestamp,
    access::{Access, CloudIo},
};
use serde_json::{Map, Value};
use wasmtime::{Store, UpdateDeadline};

use crate::{
    Error, Plugin, Problem, bindings::cloud as wit, call_state::CallState, context::Context,
    guest::Guest,
};

/// The timeout for a whole call, including the time spent waiting for I/O.
const CALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// The timeout for `Create`, which is longer because an order may have to pull and build an image.
const CREATE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A configured cloud adapter.
pub struct Cloud {
    guest: Guest<wit::CloudPlugin>,
    call_timeout: Option<Duration>,
}

/// The access that an adapter asks for, and whether its machines can reach each other. Both depend
/// on the adapter's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct CloudTerms {
    pub access: Access,
    pub peers: bool,
}

/// The parameters that the host adds to a [`CloudCall`].
#[derive(Clone, Debug, Default)]
pub struct CallParams {
    pub now: Timestamp,
    pub public_key: String,
    /// Only `Create` uses this field and `watchdog`.
    pub request_id: String,
    pub watchdog: String,
}

/// A failure of the adapter itself, as opposed to a fault that the adapter reports.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct AdapterFailure {
    pub error: Error,
    /// Whether a request may have reached the provider, or a program may have run.
    pub has_sent: bool,
}

impl From<AdapterFailure> for Fault {
    fn from(AdapterFailure { error, has_sent }: AdapterFailure) -> Self {
        if has_sent { Self::Unknown(error.to_string()) } else { Self::Busy(error.to_string()) }
    }
}

/// The result of a call. The outer error is a fault that the adapter reported, and the inner error
/// says why the host cannot use the adapter's reply.
type CallResult = Result<Result<CloudReply, String>, wit::Fault>;

impl Cloud {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        Ok(Self { guest: plugin.start(settings)?, call_timeout: None })
    }

    /// Replaces the default timeout for a whole call.
    #[must_use]
    pub fn with_timeout(self, call_timeout: Duration) -> Self {
        Self { call_timeout: Some(call_timeout), ..self }
    }

    pub fn terms(&mut self) -> Result<CloudTerms, Error> {
        let wit::Terms { access, peers } =
            self.guest.call(|world, store| world.schedhost_plugin_cloud().call_get_terms(store))?;
        let access = validate::access(access).map_err(|why| self.invalid_reply(why))?;
        Ok(CloudTerms { access, peers })
    }

    /// Calls the adapter and validates its reply. One instance serves one call.
    pub fn call(
        mut self,
        cloud_io: Arc<dyn CloudIo>,
        call: &CloudCall,
        params: &CallParams,
    ) -> Result<Result<CloudReply, Fault>, AdapterFailure> {
        let default_timeout =
            if matches!(call, CloudCall::Create(_)) { CREATE_TIMEOUT } else { CALL_TIMEOUT };
        let compute_timeout = self.guest.limits().call_time;
        let call_state =
            CallState::new(cloud_io, compute_timeout, self.call_timeout.unwrap_or(default_timeout));
        let mut has_sent = false;
        let answer = self.guest.call(|world, store| {
            begin_call(store, call_state);
            let answer = dispatch(world.schedhost_plugin_cloud(), store, call, params);
            let call_state = store.data_mut().call_state.take();
            has_sent = call_state.as_ref().is_some_and(CallState::has_sent);
            answer
        });
        match answer.map_err(|error| AdapterFailure { error, has_sent })? {
            Ok(Ok(reply)) => Ok(Ok(reply)),
            Ok(Err(why)) => Err(AdapterFailure { error: self.invalid_reply(why), has_sent }),
            Err(fault) => Ok(Err(validate::fault(fault))),
        }
    }

    fn invalid_reply(&self, why: String) -> Error {
        self.guest.error(Problem::InvalidReply(why))
    }
}

/// Gives the adapter access to cloud I/O. From then on, the timeouts of `call_state` are checked on
/// every tick and decide when the adapter is stopped.
fn begin_call(store: &mut Store<Context>, call_state: CallState) {
    store.data_mut().call_state = Some(call_state);
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(|store| {
        if let Some(state) = &store.data().call_state {
            state.time_left()?;
        }
        Ok(UpdateDeadline::Continue(1))
    });
}

fn dispatch(
    cloud: &wit::Guest,
    store: &mut Store<Context>,
    call: &CloudCall,
    params: &CallParams,
) -> wasmtime::Result<CallResult> {
    let instance = |given| validate::instance(given).map(Box::new).map(CloudReply::Instance);
    let done = |()| Ok(CloudReply::Done);
    Ok(match call {
        CloudCall::Offers(wanted) => (cloud.call_offers(store, &query(wanted))?)
            .map(|offers| validate::offers(offers).map(CloudReply::Offers)),
        CloudCall::Create(purchase) => {
            cloud.call_create(store, &order(purchase, params))?.map(instance)
        }
        CloudCall::Poll { handle } => {
            cloud.call_poll(store, handle, &params.public_key)?.map(instance)
        }
        CloudCall::List => {
            cloud.call_list(store)?.map(|all| validate::listing(all).map(CloudReply::Listing))
        }
        CloudCall::Start { handle, expiry } => {
            cloud.call_start(store, handle, params.now.0, expiry.map(|time| time.0))?.map(done)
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
    let quantities = [
        ("inbound-gb", *inbound_gb),
        ("outbound-gb", *outbound_gb),
        ("machines", (*machines).into()),
    ];
    let quantities = quantities.into_iter().filter(|(_, quantity)| *quantity > 0);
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
        labels: quantities.map(|(name, quantity)| (name.into(), quantity.to_string())).collect(),
    }
}

fn order(purchase: &Purchase, params: &CallParams) -> wit::Order {
    wit::Order {
        offer: (&purchase.offer).into(),
        label: purchase.label.clone(),
        request_id: params.request_id.clone(),
        price: purchase.price,
        image: purchase.image.clone(),
        public_key: params.public_key.clone(),
        now: params.now.0,
        expiry: purchase.expiry.map(|time| time.0),
        watchdog: params.watchdog.clone(),
        labels: Vec::new(),
    }
}
