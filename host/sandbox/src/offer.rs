//! Converts offers to and from their WIT type. Cloud adapters return offers, and both cloud
//! adapters and acquisition policies receive them.

use std::time::Duration;

use schedhost_core::{Enforcer, Offer};

use crate::{
    bindings::{market as wit, millis},
    text::sanitize,
};

impl From<&Offer> for wit::Offer {
    fn from(offer: &Offer) -> Self {
        Self {
            id: offer.id.clone(),
            zone: offer.zone.clone(),
            cpus: offer.cpus,
            memory_mib: offer.memory_mib,
            gpus: offer.gpus,
            gpu_model: offer.gpu_model.clone(),
            vram_mib: offer.vram_mib,
            disk_gb: offer.disk_gb,
            cuda: offer.cuda,
            spot: offer.spot,
            price: offer.price,
            takes_bids: offer.takes_bids,
            stopped_price: offer.stopped_price,
            inbound_price: offer.inbound_price,
            outbound_price: offer.outbound_price,
            minimum: millis(offer.minimum),
            lasts: offer.lasts.map(millis),
            reliability: offer.reliability,
            bandwidth: offer.bandwidth,
            unit: offer.unit.clone(),
            enforcer: match offer.enforcer {
                Enforcer::Provider => wit::Enforcer::Provider,
                Enforcer::Watchdog => wit::Enforcer::Watchdog,
                Enforcer::Nobody => wit::Enforcer::Nobody,
            },
            labels: offer.labels.clone().into_iter().collect(),
        }
    }
}

impl From<wit::Offer> for Offer {
    fn from(offer: wit::Offer) -> Self {
        Self {
            id: sanitize(&offer.id),
            zone: sanitize(&offer.zone),
            cpus: offer.cpus,
            memory_mib: offer.memory_mib,
            gpus: offer.gpus,
            gpu_model: sanitize(&offer.gpu_model),
            vram_mib: offer.vram_mib,
            disk_gb: offer.disk_gb,
            cuda: offer.cuda,
            spot: offer.spot,
            price: offer.price,
            takes_bids: offer.takes_bids,
            stopped_price: offer.stopped_price,
            inbound_price: offer.inbound_price,
            outbound_price: offer.outbound_price,
            minimum: Duration::from_millis(offer.minimum),
            lasts: offer.lasts.map(Duration::from_millis),
            reliability: offer.reliability,
            bandwidth: offer.bandwidth,
            unit: offer.unit,
            enforcer: match offer.enforcer {
                wit::Enforcer::Provider => Enforcer::Provider,
                wit::Enforcer::Watchdog => Enforcer::Watchdog,
                wit::Enforcer::Nobody => Enforcer::Nobody,
            },
            labels: offer.labels.into_iter().collect(),
        }
    }
}
