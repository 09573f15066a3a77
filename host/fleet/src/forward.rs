//! Makes a job's port reachable on the host's loopback interface.

use std::net::Ipv4Addr;

use futures::{StreamExt, stream::FuturesUnordered};
use schedhost_core::Port;
use tokio::net::{TcpListener, TcpStream};

use crate::{Error, Machine};

pub struct Forward {
    /// There is no listener if the job itself listens on the requested port of the host.
    listener: Option<TcpListener>,
    /// The forwarded port, with the local port that was really bound.
    pub port: Port,
}

impl Forward {
    /// Binds the local port, or a free one if it is taken, as by another job of a sweep.
    pub async fn bind(machine: &Machine, port: Port) -> Result<Self, Error> {
        if machine.capabilities().shares_ports && port.local == port.remote {
            return Ok(Self { listener: None, port });
        }
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, port.local)).await {
            Ok(listener) => listener,
            Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(Error::on_host)?,
        };
        let local = listener.local_addr().map_err(Error::on_host)?.port();
        Ok(Self { listener: Some(listener), port: Port { local, ..port } })
    }

    /// Forwards connections until dropped. Calls `failed` with the reason when one cannot be made.
    pub async fn serve(self, machine: &Machine, failed: impl Fn(String)) {
        let Some(listener) = self.listener else { return };
        let forward = async |mut local: TcpStream| {
            let session = machine.link().connection().await.session;
            match session.tunnel(self.port.remote).await {
                Ok(mut remote) => {
                    tokio::io::copy_bidirectional(&mut local, &mut remote).await.ok();
                }
                Err(why) => failed(why),
            }
        };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                Ok((local, _)) = listener.accept() => connections.push(forward(local)),
                Some(()) = connections.next() => {}
                else => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    }
}
