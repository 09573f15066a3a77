//! Tests the daemon's API as a client other than the CLI uses it, over the real socket.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    thread,
    time::Duration,
};

use futures::TryStreamExt;
use schedhost_api::{
    ApiError, Client, ClientError, ErrorCode, Selection, Update,
    requests::{
        Batch, LastCapture, ListFiles, ListJobs, ListLogs, ReadFile, SubmitJobs, Uploads, Watch,
    },
    views::{JobView, OutputStream},
};
use schedhost_core::JobId;
use schedhost_daemon::Address;
use schedhost_snapshot::{IgnoreRules, Reserved};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::world::{GATE, World, assert_contains};

const UPDATE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn connect(world: &World) -> Client {
    Address::of_project(&world.project()).connect().await.unwrap()
}

/// Uploads the project, and returns the request for one job with these keys.
pub async fn submission(world: &World, client: &mut Client, keys: Value) -> SubmitJobs {
    let project = world.project();
    let rules = IgnoreRules {
        exclude: vec![(".schedhost".into(), Reserved::StateFolder)],
        ..IgnoreRules::default()
    };
    let last_capture =
        client.last_capture(&LastCapture { project: project.clone() }).await.unwrap();
    let mut upload = Vec::new();
    let (snapshot, _) =
        schedhost_snapshot::capture(&project, &rules, &last_capture, &mut upload).unwrap();
    client.upload_snapshot(futures::stream::iter([Ok(upload.into())])).await.unwrap();
    let job = serde_json::from_value(json!({ "name": "remote", "keys": keys })).unwrap();
    let uploads = Uploads { snapshot: Some(snapshot.id().into()), ..Uploads::default() };
    let batch = Batch { project, jobs: vec![job], machines: Vec::new(), uploads };
    SubmitJobs { batch, ..SubmitJobs::default() }
}

#[track_caller]
pub fn refusal<T>(outcome: Result<T, ClientError>) -> ApiError {
    match outcome {
        Err(ClientError::Refused(error)) => error,
        Err(other) => panic!("expected a refusal, not {other}"),
        Ok(_) => panic!("expected a refusal"),
    }
}

async fn read_file(client: &mut Client, request: &ReadFile) -> Result<String, ClientError> {
    let chunks: Vec<_> = client.download(request).await?.try_collect().await?;
    Ok(String::from_utf8(chunks.concat()).unwrap())
}

fn whole_file(job: JobId, path: &str) -> ReadFile {
    ReadFile { job, path: path.into(), offset: 0, length: None }
}

/// Watches a job until `is_done` accepts it. Returns its event numbers, and the cursor after them.
async fn watch_until(
    world: &World,
    request: Watch,
    is_done: impl Fn(&JobView) -> bool,
) -> (Vec<u64>, u64) {
    let mut updates = connect(world).await.watch(&request).await.unwrap();
    let mut events = Vec::new();
    let mut has_seen_job = false;
    loop {
        match timeout(UPDATE_TIMEOUT, updates.next()).await.unwrap().unwrap() {
            Update::Event { event, .. } => events.push(event.number),
            Update::Job(job) => has_seen_job = is_done(&job),
            Update::Cursor(cursor) if has_seen_job => return (events, cursor),
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_client_uploads_submits_and_downloads_without_the_cli() {
    let world = World::new();
    world.write("input.txt", "0123456789");
    let _serve = world.serve();
    let mut client = connect(&world).await;
    let keys =
        json!({ "command": "cat input.txt; cp input.txt copy.txt", "outputs": ["copy.txt"] });
    let request = submission(&world, &mut client, keys).await;
    let job = client.call(&request).await.unwrap().jobs[0];
    watch_until(&world, Watch { jobs: vec![job], after: None, logs: false }, JobView::has_ended)
        .await;
    assert_eq!(world.job("remote")["state"], "succeeded");

    let logs = client.call(&ListLogs { jobs: vec![job], tail: None }).await.unwrap();
    let stdout = logs.iter().find(|log| log.stream == OutputStream::Stdout).unwrap();
    assert_eq!(stdout.size, 10);
    let part = ReadFile { offset: 3, length: Some(4), ..whole_file(job, &stdout.path) };
    assert_eq!(read_file(&mut client, &part).await.unwrap(), "3456");
    let beyond = ReadFile { offset: u64::MAX, ..part };
    assert_eq!(read_file(&mut client, &beyond).await.unwrap(), "");

    let outputs = ListFiles { job, path: "outputs".into(), cursor: None };
    let files = client.call(&outputs).await.unwrap().files;
    assert_eq!(json!(files), json!([{ "name": "copy.txt", "size": 10 }]));
    let copy = read_file(&mut client, &whole_file(job, "outputs/copy.txt")).await;
    assert_eq!(copy.unwrap(), "0123456789");
}

#[tokio::test]
async fn a_download_cannot_leave_its_jobs_folder() {
    let world = World::new();
    world.sh(&[], "echo done").exits(0);
    let state = world.project().join(".schedhost");
    fs::write(state.join("private"), "a key").unwrap();
    std::os::unix::fs::symlink(state.join("private"), state.join("jobs/1/link")).unwrap();
    let _serve = world.serve();
    let mut client = connect(&world).await;
    for path in ["../../private", "link", state.join("private").to_str().unwrap(), "a\0b"] {
        let error = refusal(read_file(&mut client, &whole_file(JobId(1), path)).await);
        assert_eq!(error.code, ErrorCode::NotFound, "{path}");
    }
    let parent = ListFiles { job: JobId(1), path: "..".into(), cursor: None };
    assert_eq!(refusal(client.call(&parent).await).code, ErrorCode::NotFound);
}

#[tokio::test]
async fn the_daemon_validates_what_the_cli_would_have_refused() {
    let world = World::new();
    let _serve = world.serve();
    let mut client = connect(&world).await;
    let mistakes = [
        (json!({}), "give either `command` or `script`"),
        (json!({ "command": "true", "checkpoint_every": "5s" }), "key `checkpoint_every`"),
        (json!({ "command": "true", "launcher": "nothing" }), "nothing is not a built-in plugin"),
        (json!({ "command": "true", "secrets": ["UNSET_TOKEN"] }), "needs the secret UNSET_TOKEN"),
        (json!({ "command": "true", "on": "elsewhere" }), "there is no such machine"),
        (json!({ "command": "true", "after": "nobody" }), "comes after nobody"),
        (json!({ "command": "true", "cloud": "nowhere" }), "there is no cloud nowhere"),
    ];
    for (keys, expected) in mistakes {
        let request = submission(&world, &mut client, keys).await;
        assert_contains(&refusal(client.call(&request).await).message, &[expected]);
    }
    let mut request = submission(&world, &mut client, json!({ "command": "true" })).await;
    request.batch.uploads.snapshot = Some("0".repeat(64));
    assert_contains(&refusal(client.call(&request).await).message, &["not among the stored"]);
    assert!(world.jobs().is_empty());
}

#[tokio::test]
async fn pages_cover_the_selection_once_while_more_jobs_arrive() {
    let world = World::new();
    world.configure("[jobs.sweep]\ncommand = \"true {n}\"\nmatrix = { n = [1, 2, 3, 4, 5] }");
    let _serve = world.serve();
    world.ok(&["run"]);
    let mut client = connect(&world).await;
    let selection = Selection { scope: schedhost_api::Scope::Current, ..Selection::default() };
    let mut request = ListJobs { selection, limit: Some(2), ..ListJobs::default() };
    let mut pages = Vec::new();
    loop {
        let page = client.call(&request).await.unwrap();
        pages.push(Vec::from_iter(page.jobs.iter().map(|job| job.id.0)));
        world.sh(&[], "true").exits(0);
        request.cursor = page.next;
        if request.cursor.is_none() {
            break;
        }
    }
    assert_eq!(pages, [vec![5, 4], vec![3, 2], vec![1]]);
    request.limit = Some(0);
    assert_eq!(refusal(client.call(&request).await).code, ErrorCode::Invalid);
}

#[tokio::test]
async fn a_cursor_resumes_the_event_stream_on_the_next_daemon() {
    let world = World::new();
    let first_daemon = world.serve();
    world.detach(&["--retries", "1"], &format!("touch @OUT@/begun; {GATE}; exit 3"));
    world.await_file("begun");
    let watch = |after| Watch { jobs: vec![JobId(1)], after, logs: false };
    let (early, cursor) = watch_until(&world, watch(None), |job| job.activity.is_some()).await;
    world.ok(&["stop"]);
    first_daemon.finish().exits(0);

    world.open_gate();
    let _second_daemon = world.serve();
    world.run(&["wait", "1"]).exits(3);
    let (late, _) = watch_until(&world, watch(Some(cursor)), JobView::has_ended).await;
    let (all, _) = watch_until(&world, watch(None), JobView::has_ended).await;
    assert!(!early.is_empty() && !late.is_empty(), "{early:?} {late:?}");
    assert!(late.iter().all(|&number| number > cursor));
    assert_eq!(BTreeSet::from_iter([early, late].concat()), BTreeSet::from_iter(all));
}

/// Sends one request as any HTTP client would, and returns the whole response.
fn post(world: &World, path: &str, headers: &str, body: &str) -> String {
    let mut stream = UnixStream::connect(world.project().join(".schedhost/socket")).unwrap();
    let length = body.len();
    let head =
        format!("Host: localhost\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}");
    stream.write_all(format!("POST {path} HTTP/1.1\r\n{head}\r\n{body}").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn plain_http_gets_json_answers_and_json_errors() {
    let world = World::new();
    let _serve = world.serve();
    world.sh(&["--name", "first"], "true").exits(0);
    let list = "/api/v1/jobs/list";
    assert_contains(&post(&world, list, "", "{}"), &["200 OK", r#""name":"first""#]);
    assert_contains(
        &post(&world, list, "", r#"{"limt": 1}"#),
        &["400", r#""code":"invalid""#, "limt"],
    );
    assert_contains(&post(&world, list, "", "{"), &["400", r#""code":"invalid""#]);
    assert_contains(&post(&world, "/api/v1/nothing", "", "{}"), &["404", r#""code":"not_found""#]);
    let other_version = post(&world, list, "schedhost-version: 9.9.9\r\n", "{}");
    assert_contains(&other_version, &["400", r#""code":"version_mismatch""#]);
}

/// Replaces a project's daemon with `serve`, which is called with each connection.
fn replace_daemon(world: &World, serve: impl Fn(UnixStream) + Send + 'static) {
    world.sh(&[], "true").exits(0);
    let listener = UnixListener::bind(world.project().join(".schedhost/socket")).unwrap();
    thread::spawn(move || listener.incoming().flatten().for_each(serve));
}

#[test]
fn a_daemon_of_the_first_release_is_named_with_the_way_to_end_it() {
    let world = World::new();
    replace_daemon(&world, |mut stream| {
        stream.write_all(b"{\"version\":\"0.1.0\",\"pid\":1}\n").ok();
        stream.read_exact(&mut [0]).ok();
    });
    let remedy = format!("`kill {}`", std::process::id());
    world.run(&["ps", "--all"]).exits(2).says(&["the running scheduler is not version", &remedy]);
}

#[tokio::test]
async fn only_a_submission_that_the_daemon_never_accepted_may_be_repeated() {
    let outcome_after = async |answer: &'static str| {
        let world = World::new();
        replace_daemon(&world, move |mut stream| {
            stream.read_exact(&mut [0]).unwrap();
            stream.write_all(answer.as_bytes()).unwrap();
            if !answer.is_empty() {
                // The last chunk of the body shows that the client has seen the answer.
                let mut request = Vec::new();
                while !request.ends_with(b"\r\n0\r\n\r\n") {
                    let mut byte = [0];
                    stream.read_exact(&mut byte).unwrap();
                    request.extend(byte);
                }
            }
        });
        connect(&world).await.call(&SubmitJobs::default()).await.unwrap_err()
    };
    assert!(matches!(outcome_after("").await, ClientError::Closed));
    assert!(matches!(
        outcome_after("HTTP/1.1 100 Continue\r\n\r\n").await,
        ClientError::Unanswered
    ));
}
