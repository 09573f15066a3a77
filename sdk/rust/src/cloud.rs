//! Cloud adapters: renting machines from one provider.
//!
//! An adapter reaches its provider through [`http`] or [`exec`]. Under `cargo test`, a
//! [`Script`] answers in the provider's place.

pub mod exec;
pub mod http;
mod model;
#[cfg(not(target_family = "wasm"))]
mod script;
mod settings;

use serde::{Serialize, de::DeserializeOwned};

#[cfg(not(target_family = "wasm"))]
pub use self::script::Script;
pub use self::{
    model::{is_gpu, is_model, vram_range},
    settings::{Endpoint, Pace},
};
pub use crate::glue::cloud::{
    api::{Instance, Listing, Order, Query, Route, Status, Terms},
    schedhost::plugin::{
        access::{Command, Credential, RateLimit, Request as Access, Scheme, Source},
        faults::Fault,
    },
};
use crate::{Offer, Timestamp};

/// The prefix of every order's label.
pub const LABEL_PREFIX: &str = "schedhost-";

/// A cloud adapter. Export it with [`export_cloud!`](crate::export_cloud).
///
/// The host retries, keeps the records and enforces the budget. Any call may go to a fresh adapter,
/// so keep a machine's state in the instance's handle; see [`pack`].
pub trait Cloud: DeserializeOwned {
    /// Returns the permissions that the adapter requests, and the provider's capabilities. This
    /// method may not use [`http`] or [`exec`].
    fn terms(&self) -> Terms;

    /// Returns the offers that can be rented now. The host checks each against the query again.
    fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault>;

    /// Orders a machine. Never repeat a request that the provider may have received. If anything
    /// was created, even a failed machine, return it as an instance.
    fn create(&self, order: &Order) -> Result<Instance, Fault>;

    /// Returns a machine's state, and performs any setup step that is still needed, such as
    /// installing the key. The handle may be one from [`list`](Self::list).
    fn poll(&self, handle: &str, public_key: &str) -> Result<Instance, Fault>;

    /// Lists every machine whose label begins with [`LABEL_PREFIX`]. An error must never be
    /// reported as an empty list.
    fn list(&self) -> Result<Listing, Fault>;

    /// Starts a stopped machine, with a new expiry.
    fn start(&self, handle: &str, now: Timestamp, expiry: Option<Timestamp>) -> Result<(), Fault>;

    /// Deletes a machine and its disk, and succeeds if the machine is gone already.
    fn destroy(&self, handle: &str) -> Result<(), Fault>;
}

/// Serializes a value for use as a handle or as an offer's id.
pub fn pack(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a handle is plain data")
}

/// Deserializes a value that [`pack`] serialized.
pub fn unpack<T: DeserializeOwned>(handle: &str) -> Result<T, Fault> {
    serde_json::from_str(handle)
        .map_err(|error| Fault::Invalid(format!("`{handle}` is not from this adapter: {error}")))
}

/// Creates an adapter with these settings, for a test. The error is what the user would see.
#[cfg(not(target_family = "wasm"))]
pub fn configure<C: Cloud>(settings: impl ToString) -> Result<C, String> {
    crate::glue::parse_settings(&settings.to_string())
}

impl Default for Access {
    /// Returns a request for no permissions.
    fn default() -> Self {
        Self {
            origins: Vec::new(),
            credential: None,
            rate_limits: Vec::new(),
            commands: Vec::new(),
            files: Vec::new(),
        }
    }
}

impl Default for Query {
    /// Returns a query that matches any on-demand machine.
    fn default() -> Self {
        Self {
            cpus: 0,
            memory_mib: 0,
            gpus: 0,
            gpu_model: None,
            vram_mib: 0,
            disk_gb: None,
            cuda: None,
            spot: false,
            max_price: None,
            min_reliability: 0.0,
            min_bandwidth: 0.0,
            labels: Vec::new(),
        }
    }
}

impl Offer {
    /// Creates an on-demand offer whose other fields are empty or zero.
    pub fn new(id: impl Into<String>, price: f64) -> Self {
        Self {
            id: id.into(),
            zone: String::new(),
            cpus: 0,
            memory_mib: 0,
            gpus: 0,
            gpu_model: String::new(),
            vram_mib: 0,
            disk_gb: 0,
            cuda: None,
            spot: false,
            price,
            takes_bids: false,
            stopped_price: 0.0,
            inbound_price: 0.0,
            outbound_price: 0.0,
            minimum: 0,
            lasts: None,
            reliability: None,
            bandwidth: None,
            unit: None,
            enforcer: crate::Enforcer::Nobody,
            labels: Vec::new(),
        }
    }
}

impl Order {
    /// Returns shell text that defines the watchdog's three `functions` and starts the watchdog in
    /// the background, without waiting for it.
    pub fn watchdog_script(&self, functions: &str) -> String {
        let functions = functions.trim_end();
        let watchdog = self.watchdog.trim_end();
        format!("(\ntrap '' HUP\n{functions}\n{watchdog}\n) </dev/null >/dev/null 2>&1 &\n")
    }

    /// Creates an order for a test: at the offer's price, at the epoch, for an hour.
    #[cfg(not(target_family = "wasm"))]
    pub fn sample(offer: Offer) -> Self {
        Self {
            price: offer.price,
            offer,
            label: format!("{LABEL_PREFIX}test"),
            request_id: "5b0a6c1e-8f0d-4c57-9f4e-2d1a7c3b9e60".into(),
            image: None,
            public_key: "ssh-ed25519 AAAA test".into(),
            now: 0,
            expiry: Some(3_600_000),
            watchdog: ": watch".into(),
            labels: Vec::new(),
        }
    }
}

impl Instance {
    /// Creates an instance whose other fields are empty.
    pub fn new(
        id: impl Into<String>,
        handle: impl Into<String>,
        label: impl Into<String>,
        status: Status,
    ) -> Self {
        Self {
            id: id.into(),
            handle: handle.into(),
            label: label.into(),
            status,
            routes: Vec::new(),
            address: None,
            host_keys: Vec::new(),
            price: None,
            spot: None,
            stopped_at: None,
            labels: Vec::new(),
        }
    }
}

impl Fault {
    /// Returns the fault's message for the user.
    pub fn message(&self) -> &str {
        let (Self::Unavailable(message)
        | Self::Busy(message)
        | Self::Denied(message)
        | Self::Invalid(message)
        | Self::Unknown(message)) = self;
        message
    }
}

/// Exports a [`Cloud`] as the crate's plugin.
#[macro_export]
macro_rules! export_cloud {
    ($cloud:ty) => {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        const _: () = {
            use ::std::result::Result;
            use $crate::{
                Offer, Timestamp,
                cloud::{Cloud, Fault, Instance, Listing, Order, Query, Terms},
            };

            $crate::export_plugin!($cloud, ::std::convert::identity);

            fn with<T>(call: impl FnOnce(&$cloud) -> T) -> T {
                STATE.with_borrow(|cloud| call(cloud.as_ref().expect("the host configures first")))
            }

            impl $crate::glue::cloud::api::Guest for Exported {
                fn get_terms() -> Terms {
                    with(Cloud::terms)
                }

                fn offers(query: Query) -> Result<Vec<Offer>, Fault> {
                    with(|cloud| Cloud::offers(cloud, &query))
                }

                fn create(order: Order) -> Result<Instance, Fault> {
                    with(|cloud| Cloud::create(cloud, &order))
                }

                fn poll(handle: String, public_key: String) -> Result<Instance, Fault> {
                    with(|cloud| Cloud::poll(cloud, &handle, &public_key))
                }

                fn list() -> Result<Listing, Fault> {
                    with(Cloud::list)
                }

                fn start(
                    handle: String,
                    now: Timestamp,
                    expiry: Option<Timestamp>,
                ) -> Result<(), Fault> {
                    with(|cloud| Cloud::start(cloud, &handle, now, expiry))
                }

                fn destroy(handle: String) -> Result<(), Fault> {
                    with(|cloud| Cloud::destroy(cloud, &handle))
                }
            }

            #[cfg(target_family = "wasm")]
            $crate::glue::cloud::export_cloud_half!(Exported);
        };
    };
}
