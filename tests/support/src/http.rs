//! A loopback HTTP server that replies as its test says, and records the requests that it receives.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub method: String,
    pub path: String,
    /// The request's headers, with their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub at: Instant,
}

pub struct Server {
    scheme: &'static str,
    address: SocketAddr,
    requests: Arc<Mutex<Vec<ReceivedRequest>>>,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Starts a server. `answer` returns the bytes to send before closing; see [`reply`].
    pub fn start(answer: impl FnMut(&ReceivedRequest) -> Vec<u8> + Send + 'static) -> Self {
        Self::listen(None, answer)
    }

    pub(crate) fn listen(
        tls: Option<Arc<ServerConfig>>,
        mut answer: impl FnMut(&ReceivedRequest) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("an address");
        let requests = Arc::new(Mutex::new(Vec::new()));
        let is_over = Arc::new(AtomicBool::new(false));
        let log = requests.clone();
        let over = is_over.clone();
        let thread = thread::spawn(move || {
            let streams = listener.incoming().take_while(|_| !over.load(Ordering::SeqCst));
            for stream in streams.flatten() {
                let mut stream = secure(stream, tls.clone());
                if let Ok(request) = read(&mut stream) {
                    log.lock().expect("no panic").push(request.clone());
                    _ = stream.write_all(&answer(&request)).and_then(|()| stream.flush());
                }
            }
        });
        Self { scheme, address, requests, is_over, thread: Some(thread) }
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    pub fn received(&self) -> Vec<ReceivedRequest> {
        self.requests.lock().expect("no panic").clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::SeqCst);
        _ = TcpStream::connect(self.address);
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

/// Builds a whole response. Each header is a line such as `Location: /there`.
pub fn reply(status: u16, headers: &[&str], body: &str) -> Vec<u8> {
    let headers: String = headers.iter().flat_map(|line| [line, "\r\n"]).collect();
    format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).into()
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

fn secure(stream: TcpStream, tls: Option<Arc<ServerConfig>>) -> Box<dyn Stream> {
    let Some(tls) = tls else { return Box::new(stream) };
    Box::new(StreamOwned::new(ServerConnection::new(tls).expect("a valid configuration"), stream))
}

fn read(stream: impl Read) -> io::Result<ReceivedRequest> {
    let mut reader = BufReader::new(stream);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: Vec<_> = head.collect();
    let first: Vec<_> = head.iter().take(1).flat_map(|line| line.split(' ')).collect();
    let [method, path, _] = first[..] else { return Err(io::ErrorKind::InvalidData.into()) };
    let fields = head[1..].iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> =
        fields.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").and_then(|n| n.parse().ok()).unwrap_or(0)];
    reader.read_exact(&mut body)?;
    Ok(ReceivedRequest {
        method: method.into(),
        path: path.into(),
        headers,
        body,
        at: Instant::now(),
    })
}
