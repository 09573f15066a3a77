//! A slow link: a TCP relay with a rate and a delay. It needs neither root nor netem.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

const BYTES_A_SECOND: f64 = 200e6 / 8.0;
/// In each direction.
const DELAY: Duration = Duration::from_millis(50);
const PACKET: usize = 32 << 10;

/// All of its connections share its rate, as they would the host's link.
#[derive(Clone, Default)]
pub struct Shaper(Arc<[Wire; 2]>);

/// One direction, and when it has carried all that it was given.
#[derive(Default)]
struct Wire(Mutex<Option<Instant>>);

impl Shaper {
    /// A port that leads to `target`, for as long as this process runs.
    pub fn to(&self, target: u16) -> io::Result<u16> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (port, shaper) = (listener.local_addr()?.port(), self.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shaper = shaper.clone();
                thread::spawn(move || shaper.serve(&client, target));
            }
        });
        Ok(port)
    }

    fn serve(&self, client: &TcpStream, target: u16) -> io::Result<()> {
        let (server, [out, back]) = (TcpStream::connect((Ipv4Addr::LOCALHOST, target))?, &*self.0);
        thread::scope(|scope| {
            scope.spawn(|| out.carry(client, &server));
            back.carry(&server, client);
        });
        Ok(())
    }
}

impl Wire {
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) {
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

    /// When the first of so many bytes is on the wire, and when the last.
    fn reserve(&self, bytes: usize) -> (Instant, Instant) {
        let (mut free, now) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let first = free.map_or(now, |free| free.max(now));
        (first, *free.insert(first + Duration::from_secs_f64(bytes as f64 / BYTES_A_SECOND)))
    }
}

fn sleep_until(due: Instant) {
    thread::sleep(due.saturating_duration_since(Instant::now()));
}
