//! The records of rented machines.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core as domain;

use super::{Record, Timestamp};

record! {
    struct Rental for domain::Rental {
        id: u64,
        lot as cloud_offer: CloudOffer,
        label: String,
        image: Option<String>,
        price: f64,
        stage: RentalStage,
        instance: Option<Instance>,
        #[serde(default)]
        term: Option<Duration>,
        lease: Option<Lease>,
        stays as assignments: Vec<SlotAssignment>,
        times: RentalTimes,
        pauses: Vec<Pause>,
        #[serde(default)]
        image_cost: f64,
        traffic_cost: f64,
        #[serde(default)]
        expected_traffic: ExpectedTraffic,
        latency: Option<Duration>,
        bandwidth: Option<f64>,
        doubted_until as unanswered_until: Option<Timestamp>,
        may_have_run: bool,
        spared_until as kept_for_results_until: Option<Timestamp>,
        end: Option<End>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum RentalStage for domain::RentalStage {
        Ordering,
        Starting,
        Ready,
        Stopped,
        Draining,
        Releasing,
        Ended,
    }
}

record! {
    struct CloudOffer for domain::CloudOffer {
        cloud: String,
        offer: Offer,
    }
}

record! {
    struct Offer for domain::Offer {
        id: String,
        zone: String,
        cpus: u32,
        memory_mib: u64,
        gpus: u32,
        gpu_model: String,
        vram_mib: u64,
        disk_gb: u64,
        cuda: Option<f64>,
        spot: bool,
        price: f64,
        takes_bids: bool,
        stopped_price: f64,
        inbound_price: f64,
        outbound_price: f64,
        minimum: Duration,
        lasts: Option<Duration>,
        reliability: Option<f64>,
        bandwidth: Option<f64>,
        unit: Option<String>,
        enforcer: Enforcer,
        labels: BTreeMap<String, String>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Enforcer for domain::Enforcer {
        Provider,
        Watchdog,
        Nobody,
    }
}

record! {
    struct Instance for domain::Instance {
        id: String,
        handle: String,
        label: String,
        status: InstanceStatus,
        routes: Vec<Route>,
        address: Option<String>,
        host_keys: Vec<String>,
        price: Option<f64>,
        spot: Option<bool>,
        stopped_at: Option<Timestamp>,
        labels: BTreeMap<String, String>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum InstanceStatus for domain::InstanceStatus {
        Starting,
        Running,
        Stopped,
        Unreachable,
        Failed(fault: Fault),
        Gone,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Fault for domain::Fault {
        Unavailable(reason: String),
        Busy(reason: String),
        Denied(reason: String),
        Invalid(reason: String),
        Unknown(reason: String),
    }
}

record! {
    struct Route for domain::Route {
        user: String,
        host: String,
        port: u16,
    }
}

record! {
    struct Lease for domain::Lease {
        wind_down: Timestamp,
        expiry: Timestamp,
        reserved_until: Timestamp,
        #[serde(default)]
        disk_until: Timestamp,
        #[serde(default)]
        traffic: f64,
        cut_by_budget: bool,
        #[serde(default)]
        purpose: Purpose,
        #[serde(default)]
        former_expiry: Option<Timestamp>,
    }
}

record! {
    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    enum Purpose for domain::Purpose {
        #[default]
        Work,
        Download,
        LateDownload,
    }
}

record! {
    struct SlotAssignment for domain::SlotAssignment {
        job: u64,
        slot: u32,
        from: Timestamp,
        until: Option<Timestamp>,
    }
}

record! {
    struct RentalTimes for domain::RentalTimes {
        ordered: Timestamp,
        accepted: Option<Timestamp>,
        booted: Option<Timestamp>,
        ready: Option<Timestamp>,
        attended as last_contact: Option<Timestamp>,
        gone: Option<Timestamp>,
    }
}

record! {
    struct Pause for domain::Pause {
        from: Timestamp,
        until: Option<Timestamp>,
    }
}

record! {
    #[derive(Default)]
    struct ExpectedTraffic for domain::ExpectedTraffic {
        setup: f64,
        whole as before_results: f64,
        results: f64,
        snapshot: String,
    }
}

record! {
    struct End for domain::End {
        cause: Cause,
        reason: String,
        at: Timestamp,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Cause for domain::Cause {
        Released,
        Unavailable,
        Failed,
        Revoked,
        Expired,
    }
}
