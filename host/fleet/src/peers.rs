//! Checks that the machines of a gang can reach each other, so that a wrong address causes an error
//! that names the two machines instead of a hang in the rendezvous.

use std::{fs::File, io::Read, time::Duration};

use futures::future::try_join_all;
use schedhost_protocol::process::{PeerCheck, Program};

use crate::{Error, ErrorKind, Logs, Process, Secrets, Workspace, error::sanitize};

const TIMEOUT: Duration = Duration::from_secs(20);

/// The member that represents its machine in the check.
pub struct Peer {
    pub workspace: Workspace,
    pub address: String,
    pub port: u16,
    pub logs: Logs,
}

/// Checks that each peer reaches the others. The check passes if it cannot be run on some machine.
pub async fn check_peers(peers: &[Peer], token: &str) -> Result<(), Error> {
    let addresses: &Vec<_> = &peers.iter().map(|peer| (peer.address.clone(), peer.port)).collect();
    let run = async |(index, Peer { workspace, logs, .. }): (usize, &Peer)| {
        let member = workspace.folder();
        let spawner = workspace.spawner();
        let process = spawner.process_in(format!("{}/peers", member.path()));
        let check = PeerCheck {
            peers: addresses.clone(),
            own_index: index,
            token: token.to_owned(),
            timeout: TIMEOUT,
        };
        spawner.spawn(&process, Program::CheckPeers(check), &Secrets::new()).await?;
        process.follow(logs).await?;
        Ok::<_, Error>(
            process.copy_remaining_logs(logs, Process::FINAL_OUTPUT_TIMEOUT).await?.code == Some(0),
        )
    };
    let mut runs = Vec::new();
    for peer in peers.iter().enumerate() {
        runs.push(run(peer));
    }
    if try_join_all(runs).await?.contains(&false) {
        return Ok(());
    }
    for from in peers {
        let mut failures = String::new();
        File::open(&from.logs.stdout)
            .and_then(|log| log.take(4096).read_to_string(&mut failures))
            .ok();
        if let Some((index, why)) = failures.lines().find_map(|line| line.split_once(' '))
            && let Some(Peer { workspace, address, port, .. }) =
                index.parse().ok().and_then(|i: usize| peers.get(i))
        {
            let from = from.workspace.folder().machine().name();
            let to = workspace.folder().machine().name();
            return Err(Error::new(
                ErrorKind::PeerUnreachable,
                format!(
                    "{from} cannot reach {to} at {address}, port {port} ({}); \
                 set `address` in [machines.{to}], or open the firewall between them",
                    sanitize(why.as_bytes())
                ),
            ));
        }
    }
    Ok(())
}
