//! Checks that the machines of a gang can reach each other, so that a wrong address causes an error
//! that names the two machines instead of a hang in the rendezvous.

use std::{fs::File, io::Read};

use futures::future::try_join_all;

use crate::{
    Error, ErrorKind, Logs, Process, Secrets, Workspace,
    error::sanitize,
    quote::{command_line, sh},
};

const TIMEOUT_SECONDS: u32 = 20;

/// The member that represents its machine in the check.
pub struct Peer {
    pub workspace: Workspace,
    pub address: String,
    pub port: u16,
    pub logs: Logs,
}

/// Checks that each peer reaches the others. The check passes if a machine has no Python to run it.
pub async fn check_peers(peers: &[Peer], token: &str) -> Result<(), Error> {
    let list =
        command_line(peers.iter().flat_map(|peer| [peer.address.clone(), peer.port.to_string()]));
    let list = &list;
    let run = async |(index, Peer { workspace, logs, .. }): (usize, &Peer)| {
        let member = workspace.folder();
        let spawner = workspace.spawner();
        let process = spawner.process_in(format!("{}/peers", member.path()));
        let script = sh!(
            ". {}/prelude\nexec python3 {}/peers.py {} {} {}",
            member.path(),
            member.facts().kit,
            TIMEOUT_SECONDS,
            token,
            index
        );
        spawner.spawn(&process, &format!("{script} {list}"), &Secrets::new()).await?;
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
