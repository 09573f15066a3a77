//! The adapter for Google Compute Engine.

mod api;
mod catalog;
mod create;
mod instance;
mod name;
mod offers;
mod operation;
mod poll;
mod scheduling;
mod settings;
#[cfg(test)]
mod tests;
mod vm_client;

use schedhost_sdk::{
    Offer, Timestamp,
    cloud::{
        Access, Cloud, Credential, Fault, Instance, Listing, Order, Query, Scheme, Source, Terms,
        unpack,
    },
};

use crate::{
    create::NewVm, offers::Search, scheduling::termination_time, settings::Gce, vm_client::VmClient,
};

const SCOPE: &str = "https://www.googleapis.com/auth/compute";
/// The gap between requests. The quotas allow far more, but the rest of the project shares them.
const GAP_SECONDS: f64 = 0.1;

impl Cloud for Gce {
    fn terms(&self) -> Terms {
        // Google's own libraries search these files in the same order.
        let files = [
            "$GOOGLE_APPLICATION_CREDENTIALS",
            "$CLOUDSDK_CONFIG/application_default_credentials.json",
            "~/.config/gcloud/application_default_credentials.json",
        ];
        let sources = files.map(|path| Source::File(path.into())).into();
        let limit = |method| self.pace.limit(method, "/compute/", GAP_SECONDS);
        let access = Access {
            origins: vec![self.endpoint.to_string()],
            credential: Some(Credential { sources, scheme: Scheme::GoogleOauth(SCOPE.into()) }),
            rate_limits: ["GET", "POST", "DELETE"].map(limit).into(),
            ..Access::default()
        };
        Terms { access, peers: true }
    }

    fn offers(&self, query: &Query) -> Result<Vec<Offer>, Fault> {
        Search { settings: self, query }.run()
    }

    fn create(&self, order: &Order) -> Result<Instance, Fault> {
        NewVm { settings: self, order }.insert()
    }

    fn poll(&self, handle: &str, _: &str) -> Result<Instance, Fault> {
        poll::poll_vm(self, unpack(handle)?)
    }

    fn list(&self) -> Result<Listing, Fault> {
        poll::list_vms(self)
    }

    fn start(&self, handle: &str, now: Timestamp, expiry: Option<Timestamp>) -> Result<(), Fault> {
        let termination_time = termination_time(now, expiry, self.shortest_run);
        VmClient::new(self.api(), &unpack(handle)?).restart(termination_time)
    }

    fn destroy(&self, handle: &str) -> Result<(), Fault> {
        VmClient::new(self.api(), &unpack(handle)?).delete()
    }
}

schedhost_sdk::export_cloud!(Gce);
