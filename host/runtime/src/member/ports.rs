//! Forwards a job's ports from the machine of its first slot to the host.

use std::sync::Arc;

use futures::future::join_all;
use schedhost_fleet::{Forward, Machine};

use super::{record::MemberRecord, reporter::Reporter};

pub(super) struct PortForwarder {
    pub record: MemberRecord,
    pub machine: Arc<Machine>,
    pub reporter: Reporter,
}

impl PortForwarder {
    /// Forwards the ports until the future is dropped. A failure to do so never ends the job.
    pub async fn serve(&self) {
        if self.record.member().slot() != 0 {
            return;
        }
        let mut forwards = Vec::new();
        for &port in &self.record.spec().ports {
            forwards.push(async move {
                match Forward::bind(&self.machine, port).await {
                    Ok(forward) => self.serve_port(forward).await,
                    Err(error) => self.reporter.warn(format!("cannot forward a port: {error}")),
                }
            });
        }
        join_all(forwards).await;
    }

    async fn serve_port(&self, forward: Forward) {
        let remote = forward.port.remote;
        let local = forward.port.local;
        let machine = self.machine.name();
        self.reporter.info(format!("port {remote} of {machine} is at http://localhost:{local}"));
        let log_failure = |why| tracing::warn!(machine, "forwarding port {remote}: {why}");
        forward.serve(&self.machine, log_failure).await;
    }
}
