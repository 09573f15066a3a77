use schedhost_sdk::placement::{Cluster, Policy};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Fifo {}

impl Policy for Fifo {
    fn schedule(&mut self, cluster: &mut Cluster) {
        cluster.refill();
        loop {
            let Some(head) = cluster.queue().next().map(|job| job.id) else { return };
            if !cluster.try_start(head) {
                return cluster.explain(head, "is next, and waits for running jobs to make room");
            }
        }
    }
}

schedhost_sdk::export_policy!(Fifo);
