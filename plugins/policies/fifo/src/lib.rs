//! A placement policy that starts jobs in queue order, and lets no job overtake another.

use schedhost_sdk::placement::{Cluster, Policy};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Fifo {}

impl Policy for Fifo {
    fn schedule(&mut self, cluster: &mut Cluster) {
        cluster.refill();
        if let Some(head) = cluster.start_in_order() {
            cluster.explain(head, "is next, and waits for running jobs to make room");
        }
    }
}

schedhost_sdk::export_policy!(Fifo);
