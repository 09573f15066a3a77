//! Simulates a slow link with a TCP relay that has a rate and a delay, without root or netem.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// The delay in each direction.
const DELAY: Duration = Duration::from_millis(50);
const PACKET: usize = 32 << 10;

/// A slow link. All of its connections share its rate, as they would share the host's real link.
#[derive(Clone)]
pub struct Shaper(Arc<[Wire; 2]>);

/// One direction of the link.
struct Wire {
    bytes_per_second: f64,
    /// When the wire will have sent all the queued bytes.
    free_at: Mutex<Option<Instant>>,
}

impl Shaper {
    /// Creates a link with these rates in Mbit/s, from the host and to it.
    pub fn new(rates: [f64; 2]) -> Self {
        let wire =
            |megabits| Wire { bytes_per_second: megabits * 1e6 / 8.0, free_at: Mutex::default() };
        Self(Arc::new(rates.map(wire)))
    }

    /// Returns a port that is relayed to `target` for as long as this process runs.
    pub fn to(&self, target: u16) -> io::Result<u16> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let shaper = self.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shaper = shaper.clone();
                thread::spawn(move || shaper.serve(&client, target));
            }
        });
        Ok(port)
    }

    fn serve(&self, client: &TcpStream, target: u16) -> io::Result<()> {
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
        let [out, back] = &*self.0;
        thread::scope(|scope| {
            scope.spawn(|| out.forward(client, &server));
            back.forward(&server, client);
        });
        Ok(())
    }
}

impl Wire {
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let (departures, arrivals) = mpsc::channel::<(Instant, Vec<u8>)>();
        thread::scope(|scope| {
            scope.spawn(move || {
                to.set_nodelay(true)?;
                for (due, packet) in arrivals {
                    sleep_until(due);
                    to.write_all(&packet)?;
                }
                to.shutdown(Shutdown::Write)
            });
            let mut packet = [0; PACKET];
            while let Ok(length @ 1..) = from.read(&mut packet) {
                let (first, last) = self.reserve(length);
                if departures.send((last + DELAY, packet[..length].to_vec())).is_err() {
                    break;
                }
                sleep_until(first);
            }
            drop(departures);
        });
    }

    /// Reserves the wire for `bytes`, and returns when the first and the last of them are sent.
    fn reserve(&self, bytes: usize) -> (Instant, Instant) {
        let mut free_at = self.free_at.lock();
        let now = Instant::now();
        let first = free_at.map_or(now, |free_at| free_at.max(now));
        let last = first + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *free_at = Some(last);
        (first, last)
    }
}

fn sleep_until(due: Instant) {
    thread::sleep(due.saturating_duration_since(Instant::now()));
}
