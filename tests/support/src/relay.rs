//! A TCP relay with which a test can cut, stall, slow down or refuse connections.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// A loopback TCP relay in front of a port.
pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    up: AtomicU64,
    down: AtomicU64,
}

#[derive(Default)]
struct State {
    stalled: bool,
    refusing: bool,
    dropped: bool,
    bytes_per_second: Option<u32>,
    /// Both ends of each connection, by order of arrival.
    open: HashMap<usize, Arc<[TcpStream; 2]>>,
}

impl Relay {
    /// Starts relaying from a free port to `target`.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a port is free");
        let port = listener.local_addr().expect("the listener is bound").port();
        let relay = Self { port, shared: Arc::default() };
        let shared = Arc::clone(&relay.shared);
        thread::spawn(move || {
            for (id, client) in listener.incoming().flatten().enumerate() {
                if shared.state().dropped {
                    break;
                }
                let shared = Arc::clone(&shared);
                thread::spawn(move || shared.serve(id, client, target));
            }
        });
        relay
    }

    /// Returns the port to connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Drops the current connections. New ones are still let through.
    pub fn cut(&self) {
        self.change(|state| {
            for (_, ends) in state.open.drain() {
                for end in ends.iter() {
                    let _ = end.shutdown(Shutdown::Both);
                }
            }
        });
    }

    /// Holds all bytes, of current and new connections, until [`restore`](Self::restore).
    pub fn stall(&self) {
        self.change(|state| state.stalled = true);
    }

    /// Limits the rate of each connection, in each direction.
    pub fn limit_rate(&self, bytes_per_second: u32) {
        self.change(|state| state.bytes_per_second = Some(bytes_per_second));
    }

    /// Closes new connections until [`restore`](Self::restore). Current connections continue.
    pub fn refuse(&self) {
        self.change(|state| state.refusing = true);
    }

    /// Ends a stall or a refusal.
    pub fn restore(&self) {
        self.change(|state| {
            state.stalled = false;
            state.refusing = false;
        });
    }

    /// Returns the number of open connections.
    pub fn connections(&self) -> usize {
        self.shared.state().open.len()
    }

    /// Returns the bytes passed towards the target so far.
    pub fn bytes_up(&self) -> u64 {
        self.shared.up.load(Relaxed)
    }

    /// Returns the bytes passed back from the target so far.
    pub fn bytes_down(&self) -> u64 {
        self.shared.down.load(Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.change(|state| {
            state.refusing = true;
            state.dropped = true;
        });
        self.cut();
        // This connection wakes the listening thread, which then exits.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no relay thread panics")
    }

    fn serve(&self, id: usize, client: TcpStream, target: u16) -> io::Result<()> {
        let mut state = self.state();
        if state.refusing {
            return Ok(());
        }
        let ends = Arc::new([client, TcpStream::connect((Ipv4Addr::LOCALHOST, target))?]);
        state.open.insert(id, Arc::clone(&ends));
        drop(state);

        let [client, server] = &*ends;
        thread::scope(|scope| {
            scope.spawn(|| self.forward(id, client, server, &self.up));
            self.forward(id, server, client, &self.down);
        });
        self.state().open.remove(&id);
        Ok(())
    }

    fn forward(&self, id: usize, mut from: &TcpStream, mut to: &TcpStream, forwarded: &AtomicU64) {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 64 << 10];
        loop {
            let count = from.read(&mut buffer).unwrap_or(0);
            let rate = self.state().bytes_per_second;
            if let Some(rate) = rate {
                thread::sleep(Duration::from_secs(count as u64) / rate);
            }
            let is_stalled = |state: &mut State| state.stalled && state.open.contains_key(&id);
            drop(self.changed.wait_while(self.state(), is_stalled));
            forwarded.fetch_add(count as u64, Relaxed);
            if count == 0 || to.write_all(&buffer[..count]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}
