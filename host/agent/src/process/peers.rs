//! Checks that this machine and its peers can reach each other.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::process::PeerCheck;

use crate::failure::{Context, Result, describe};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub fn check(PeerCheck { peers, own_index, token, timeout }: &PeerCheck) -> Result {
    let deadline = Instant::now() + *timeout;
    let greeting = |index: usize| format!("{token} {index}\n");
    let (address, port) = &peers[*own_index];
    let listener = match address.contains(':') {
        true => TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)),
        false => TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)),
    };
    let listener = listener.cannot("listen on", format!("port {port}"))?;
    let (all_answered, answers) = mpsc::channel();
    let own_greeting = greeting(*own_index);
    let callers = peers.len() - 1;
    thread::spawn(move || {
        let answer = |mut caller: TcpStream| caller.write_all(own_greeting.as_bytes()).ok();
        all_answered.send(listener.incoming().flatten().filter_map(answer).take(callers).count())
    });

    thread::scope(|scope| {
        for (index, peer) in peers.iter().enumerate().filter(|(index, _)| index != own_index) {
            scope.spawn(move || {
                if let Err(error) = keep_calling(peer, &greeting(index), deadline) {
                    println!("{index} {}", describe(&error));
                }
            });
        }
    });
    answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
    Ok(())
}

fn keep_calling(peer: &(String, u16), greeting: &str, deadline: Instant) -> io::Result<()> {
    loop {
        let outcome = call(peer, greeting);
        if outcome.is_ok() || Instant::now() > deadline {
            return outcome;
        }
        thread::sleep(RETRY_PAUSE);
    }
}

fn call((host, port): &(String, u16), greeting: &str) -> io::Result<()> {
    // A static binary cannot use every name service, so only the job can tell if a name is wrong.
    let Ok(addresses) = (host.as_str(), *port).to_socket_addrs() else { return Ok(()) };
    let mut connected = Err(io::Error::other("it has no address"));
    for address in addresses {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let connection = connected?;
    connection.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    let mut answer = Vec::new();
    connection.take(greeting.len() as u64).read_to_end(&mut answer)?;
    if answer == greeting.as_bytes() {
        Ok(())
    } else {
        Err(io::Error::other("something else answers there"))
    }
}
