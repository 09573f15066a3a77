//! Serves the requests that need no scheduler, within a command's own process.

use std::time::Duration;

use schedhost_api::{Client, ClientError, Peer};
use tokio::task::spawn_blocking;

use crate::{Address, caller::Caller, connections::Connections, records::Records, routes};

const BUFFER_BYTES: usize = 256 << 10;

/// A server for one client. It locks the state folder at the first request that reads the store,
/// and holds the lock until it is closed.
pub struct OfflineServer {
    connections: Connections,
    records: Records,
}

impl OfflineServer {
    pub async fn start(address: &Address) -> Result<(Self, Client), ClientError> {
        let records = Records::unopened(address.0.clone());
        let connections = Connections::new(routes::without_scheduler(&records));
        let (client_end, server_end) = tokio::io::duplex(BUFFER_BYTES);
        connections.serve(server_end, Caller::of_this_process());
        let peer = Peer { state_folder: address.path().to_owned(), pid: None };
        Ok((Self { connections, records }, Client::new(client_end, peer).await?))
    }

    pub async fn close(self) {
        let Self { connections, records } = self;
        connections.close(Duration::ZERO).await;
        spawn_blocking(move || records.close()).await.ok();
    }
}
