//! A client's connection to the daemon.

use std::{io, path::PathBuf, pin::pin, time::Duration};

use bytes::Bytes;
use futures::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    Method, Response,
    body::{Frame, Incoming},
    client::conn::http1::{self, SendRequest},
    header::{CONTENT_TYPE, EXPECT, HOST},
};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::sleep,
};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
    sync::CancellationToken,
};

use crate::{
    ApiError, ErrorCode, Request, Selection, Update, VERSION, VERSION_HEADER, paths,
    requests::{Detail, JobPage, LastCapture, ListJobs, ReadFile, Watch},
};

/// How long the daemon may take to begin reading a request. Answering it may take any time.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(15);
const JSON: &str = "application/json";
const BYTES: &str = "application/octet-stream";

type ByteStream = BoxStream<'static, io::Result<Bytes>>;
type Body = StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The daemon has exited, or is about to. The request can safely be sent to the next daemon.
    #[error("the connection to the scheduler was lost")]
    Closed,
    /// The daemon may have carried out a request that must not be sent twice.
    #[error("the scheduler died during the submission; `schedhost ps` shows whether it was queued")]
    Unanswered,
    #[error("the scheduler of {} does not answer; if it is suspended, `fg` resumes it", .0.display())]
    Unresponsive(PathBuf),
    #[error(
        "the running scheduler is not version {VERSION}, as this command is; \
         end it with `kill {}`, which leaves its jobs running",
        .0.map_or("PID".into(), |pid| pid.to_string())
    )]
    OtherVersion(Option<i32>),
    #[error("the scheduler is from a different build ({0}); `schedhost stop` ends it")]
    InvalidResponse(serde_json::Error),
    #[error("cannot encode a request to the scheduler: {0}")]
    InvalidRequest(String),
    #[error(transparent)]
    Refused(ApiError),
}

/// Identifies a daemon in messages about it.
#[derive(Clone, Debug)]
pub struct Peer {
    pub state_folder: PathBuf,
    pub pid: Option<i32>,
}

/// One connection, which carries one request at a time. A background daemon keeps running for as
/// long as a connection to it is open.
pub struct Client {
    sender: SendRequest<Body>,
    peer: Peer,
}

/// A request whose body is held back until the daemon has accepted the request.
struct Outgoing {
    method: Method,
    path: &'static str,
    content_type: &'static str,
    body: ByteStream,
    is_repeatable: bool,
}

impl Client {
    pub async fn new(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
    ) -> Result<Self, ClientError> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|_| ClientError::Closed)?;
        tokio::spawn(connection);
        Ok(Self { sender, peer })
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, ClientError> {
        let request = Outgoing { is_repeatable: R::IS_REPEATABLE, ..post(R::PATH, request)? };
        let body = self.fetch(request).await?;
        serde_json::from_slice(&body).map_err(ClientError::InvalidResponse)
    }

    /// Lists the selected jobs from all pages, oldest first.
    pub async fn all_jobs(
        &mut self,
        selection: &Selection,
        detail: Detail,
    ) -> Result<JobPage, ClientError> {
        let mut request = ListJobs { selection: selection.clone(), detail, ..ListJobs::default() };
        let mut all = JobPage::default();
        loop {
            let page = self.call(&request).await?;
            all.jobs.extend(page.jobs);
            all.is_stale |= page.is_stale;
            request.cursor = page.next;
            if request.cursor.is_none() {
                all.jobs.reverse();
                return Ok(all);
            }
        }
    }

    /// Streams a file, or a part of one. The connection is busy until the stream has ended.
    pub async fn download(
        &mut self,
        request: &ReadFile,
    ) -> Result<impl Stream<Item = Result<Bytes, ClientError>> + use<>, ClientError> {
        let body = self.send(post(paths::FILE, request)?).await?;
        Ok(body.into_data_stream().map_err(|_| ClientError::Closed))
    }

    pub async fn upload_blob(&mut self, bytes: Bytes) -> Result<(), ClientError> {
        self.fetch(put(paths::BLOBS, once(bytes))).await.map(drop)
    }

    /// Returns what the daemon kept from the last upload of a project, in the snapshot's own format.
    pub async fn last_capture(&mut self, request: &LastCapture) -> Result<Bytes, ClientError> {
        self.fetch(post(paths::LAST_CAPTURE, request)?).await
    }

    pub async fn upload_snapshot(
        &mut self,
        upload: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), ClientError> {
        self.fetch(put(paths::SNAPSHOTS, upload.boxed())).await.map(drop)
    }

    /// Turns the connection into an event stream.
    pub async fn watch(mut self, request: &Watch) -> Result<Updates, ClientError> {
        let body = self.send(post(paths::EVENTS, request)?).await?;
        let bytes = body.into_data_stream().map_err(io::Error::other).boxed();
        let lines = FramedRead::new(StreamReader::new(bytes), LinesCodec::new());
        Ok(Updates { lines, _connection: self })
    }

    /// Sends a request, and reads its whole response.
    async fn fetch(&mut self, request: Outgoing) -> Result<Bytes, ClientError> {
        let error_if_lost = request.error_if_lost();
        let body = self.send(request).await?;
        Ok(body.collect().await.map_err(|_| error_if_lost)?.to_bytes())
    }

    /// Sends a request, and returns the body of a successful response.
    ///
    /// The request's body is sent only after the daemon has answered `100 Continue`. If the
    /// connection is lost before that, the daemon has certainly done nothing. After it, a daemon
    /// that shuts down answers first.
    async fn send(&mut self, request: Outgoing) -> Result<Incoming, ClientError> {
        let error_if_lost = request.error_if_lost();
        let accepted = CancellationToken::new();
        let request = request.into_http(accepted.clone())?;
        let exchange = async {
            self.sender.ready().await?;
            self.sender.send_request(request).await
        };
        let mut exchange = pin!(exchange);
        let response = tokio::select! {
            biased;
            response = &mut exchange => response,
            () = accepted.cancelled() => exchange.await,
            () = sleep(ACCEPT_TIMEOUT) => {
                return Err(ClientError::Unresponsive(self.peer.state_folder.clone()));
            }
        };
        match response {
            Ok(response) => check_status(response, &self.peer).await,
            // The daemon of release 0.1.0 does not speak HTTP.
            Err(error) if error.is_parse() => Err(ClientError::OtherVersion(self.peer.pid)),
            Err(_) if accepted.is_cancelled() => Err(error_if_lost),
            Err(_) => Err(ClientError::Closed),
        }
    }
}

async fn check_status(response: Response<Incoming>, peer: &Peer) -> Result<Incoming, ClientError> {
    if response.headers().get(VERSION_HEADER).is_none_or(|version| version != VERSION) {
        return Err(ClientError::OtherVersion(peer.pid));
    }
    if response.status().is_success() {
        return Ok(response.into_body());
    }
    let body = response.into_body().collect().await.map_err(|_| ClientError::Closed)?;
    let error: ApiError =
        serde_json::from_slice(&body.to_bytes()).map_err(ClientError::InvalidResponse)?;
    match error.code {
        ErrorCode::Unavailable => Err(ClientError::Closed),
        _ => Err(ClientError::Refused(error)),
    }
}

impl Outgoing {
    /// Returns the error for a connection that is lost after the daemon has accepted the request.
    fn error_if_lost(&self) -> ClientError {
        if self.is_repeatable { ClientError::Closed } else { ClientError::Unanswered }
    }

    /// Builds the HTTP request. `accepted` is triggered when the daemon asks for the body.
    fn into_http(self, accepted: CancellationToken) -> Result<hyper::Request<Body>, ClientError> {
        let Self { method, path, content_type, body, .. } = self;
        let is_accepted = accepted.clone().cancelled_owned();
        let held_back = async {
            is_accepted.await;
            Ok(body)
        };
        let frames = held_back.try_flatten_stream().map_ok(Frame::data).boxed();
        let mut request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, "localhost")
            .header(VERSION_HEADER, VERSION)
            .header(CONTENT_TYPE, content_type)
            .header(EXPECT, "100-continue")
            .body(StreamBody::new(frames))
            .map_err(|error| ClientError::InvalidRequest(error.to_string()))?;
        hyper::ext::on_informational(&mut request, move |_| accepted.cancel());
        Ok(request)
    }
}

fn post(path: &'static str, request: &impl Serialize) -> Result<Outgoing, ClientError> {
    let json = serde_json::to_vec(request)
        .map_err(|error| ClientError::InvalidRequest(error.to_string()))?;
    let body = once(json.into());
    Ok(Outgoing { method: Method::POST, path, content_type: JSON, body, is_repeatable: true })
}

fn put(path: &'static str, body: ByteStream) -> Outgoing {
    Outgoing { method: Method::PUT, path, content_type: BYTES, body, is_repeatable: true }
}

fn once(bytes: Bytes) -> ByteStream {
    stream::once(ready(Ok(bytes))).boxed()
}

/// The event stream.
pub struct Updates {
    lines: FramedRead<StreamReader<ByteStream, Bytes>, LinesCodec>,
    _connection: Client,
}

impl Updates {
    /// Waits for the next update, and fails with [`ClientError::Closed`] when the daemon exits.
    /// Cancelling the wait loses no update.
    pub async fn next(&mut self) -> Result<Update, ClientError> {
        let Some(Ok(line)) = self.lines.next().await else { return Err(ClientError::Closed) };
        serde_json::from_str(&line).map_err(ClientError::InvalidResponse)
    }
}
