//! Making a job's port reachable on the host's loopback.

use std::net::Ipv4Addr;

use futures::{StreamExt, stream::FuturesUnordered};
use schedhost_core::Port;
use tokio::net::{TcpListener, TcpStream};

use crate::{Access, Error, Machine};

pub struct Forward {
    /// None where the job's own port is that port already.
    listener: Option<TcpListener>,
    /// With the local port that it really got.
    pub port: Port,
}

impl Forward {
    /// If the local port is taken, as by another job of a sweep, a free one stands in.
    pub async fn bind(machine: &Machine, port: Port) -> Result<Self, Error> {
        if machine.spec().access == Access::Local && port.local == port.remote {
            return Ok(Self { listener: None, port });
        }
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, port.local)).await {
            Ok(listener) => listener,
            Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(Error::new)?,
        };
        let local = listener.local_addr().map_err(Error::new)?.port();
        Ok(Self { listener: Some(listener), port: Port { local, ..port } })
    }

    /// Carries connections until dropped. `failed` is told why one could not be made.
    pub async fn serve(self, machine: &Machine, failed: impl Fn(String)) {
        let Some(listener) = self.listener else { return };
        let carry = async |mut near: TcpStream| match machine
            .connection()
            .await
            .0
            .transport
            .tunnel(self.port.remote)
            .await
        {
            Ok(mut far) => drop(tokio::io::copy_bidirectional(&mut near, &mut far).await),
            Err(why) => failed(why),
        };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                Ok((near, _)) = listener.accept() => connections.push(carry(near)),
                Some(()) = connections.next() => {}
                else => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    }
}
