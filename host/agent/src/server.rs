//! Serves one connection of the host on stdin and stdout.

use std::{
    env,
    fs::File,
    io::{self, BufReader, IoSlice, Read, Write},
    os::fd::AsFd,
    sync::{Arc, Mutex},
};

use schedhost_protocol::{
    AnyRequest, Buffer, Frame, GREETING, Header, Incoming, Multiplexer, Notice, decode, encode,
    machine::{MachineFacts, Probe},
};

use crate::{
    call::Call,
    checkpoint,
    environment::{base, installer_settings, programs},
    failure::{Context, Result, lock},
    files::{operations, queries, seal},
    gpu_claims::keeper::ClaimKeeper,
    machine::{gpus::GpuWatcher, lease, probe, trash},
    member::{folder, outputs, retirement},
    offline_snapshot::store,
    process::{descendants, monitor::Monitor, run, spawner::Spawner, stop},
    thread_pool::ThreadPool,
    transfer::{download, reuse, upload},
    usage::sampler::Sampler,
};

/// The state that requests share. It can all be lost.
struct Agent {
    monitor: Arc<Monitor>,
    gpu_watcher: Arc<GpuWatcher>,
    gpu_claims: Arc<ClaimKeeper>,
    spawner: Spawner,
}

/// Returns once the connection has ended and the requests in progress have too. A stop that has
/// begun is therefore finished without the host.
pub fn serve() -> Result {
    env::set_current_dir(base::home())
        .or_else(|_| env::set_current_dir("/"))
        .cannot("enter", "/")?;
    let (input, mut output) = take_standard_streams().cannot("use", "stdin and stdout")?;
    writeln!(output, "{GREETING}").cannot("write to", "stdout")?;

    let output = Mutex::new(output);
    // A failed write means that the connection has ended, which the reader notices too.
    let multiplexer = Multiplexer::new(move |frame| _ = write_frame(&mut lock(&output), &frame));
    let events = || {
        let multiplexer = multiplexer.clone();
        Box::new(move |event| multiplexer.notify(encode(&event)))
    };
    let agent = Arc::new(Agent {
        monitor: Monitor::new(events()),
        gpu_watcher: GpuWatcher::new(events()),
        gpu_claims: ClaimKeeper::new(events()),
        spawner: Spawner::default(),
    });
    let threads = ThreadPool::default();
    let sampler = Sampler::new(events());
    let mut input = BufReader::new(input);
    while let Ok(frame) = read_frame(&mut input) {
        match multiplexer.receive(frame)? {
            Some(Incoming::Call(stream)) => {
                let agent = agent.clone();
                threads.run(move || agent.handle(&Call(stream))).cannot("start", "a thread")?;
            }
            Some(Incoming::Notice(notice)) => match decode(&notice)? {
                Notice::Watch { id, folder } => agent.monitor.watch(id, folder.0),
                Notice::Unwatch { id } => agent.monitor.unwatch(id),
                Notice::StartSampling { id, target } => sampler.add(id, target),
                Notice::StopSampling { id } => sampler.remove(id),
            },
            None => {}
        }
    }
    multiplexer.close();
    threads.wait_until_idle();
    Ok(())
}

impl Agent {
    fn handle(&self, call: &Call) {
        use AnyRequest::*;
        let Ok(Ok(request)) = call.receive().map(|bytes| decode(&bytes)) else { return };
        let Self { monitor, gpu_watcher, gpu_claims, spawner } = self;
        match request {
            Probe(it) => call.answer(it, |it| self.probe(&it)),
            CheckGpus(it) => call.answer(it, |_| gpu_watcher.check_now()),
            WatchGpuClaims(it) => call.answer(it, |it| gpu_claims.watch(it)),
            ClaimGpus(it) => call.answer(it, |it| gpu_claims.claim(it)),
            ReleaseGpus(it) => call.answer(it, |it| gpu_claims.release(it)),
            ListBoundPorts(it) => call.answer(it, |_| Ok(probe::bound_ports())),
            RenewLease(it) => call.answer(it, lease::renew),
            ConfirmRenewal(it) => call.answer(it, lease::confirm),
            FillTrash(it) => call.answer(it, trash::fill),
            EmptyTrash(it) => call.answer(it, trash::empty),

            Run(it) => call.answer(it, run::run),
            FindProgram(it) => call.answer(it, programs::find_first),
            ReadInstallerSettings(it) => call.answer(it, installer_settings::read),

            Spawn(it) => call.answer(it, |it| {
                let folder = it.folder.clone();
                let gpu_claim = gpu_claims.request_of(&it.member);
                spawner.spawn(it, gpu_claim, &monitor.wake_fifo())?;
                monitor.refresh(&folder);
                Ok(())
            }),
            ReadStatuses(it) => call.answer(it, |it| Ok(monitor.read(&it.0))),
            RefreshWatches(it) => call.answer(it, |_| {
                spawner.forget_ended_supervisors();
                monitor.refresh_all();
                Ok(())
            }),
            HasDescendants(it) => call.answer(it, |it| Ok(!descendants::find(&it.0).is_empty())),
            Notify(it) => call.answer(it, stop::notify),
            Stop(it) => call.answer(it, |it| {
                stop::stop(&it, || call.is_cancelled())?;
                Ok(monitor.read(&stop::process_folders(&it)))
            }),

            Apply(it) => call.answer(it, |it| operations::apply(it, call)),
            ReadFile(it) => call.answer(it, |it| Ok(queries::read(&it)?.map(Into::into))),
            MeasureFiles(it) => call.answer(it, queries::measure),
            ResolvePath(it) => call.answer(it, queries::resolve),
            FindModified(it) => call.answer(it, seal::find_modified),

            ReadProgress(it) => call.answer(it, upload::read_progress),
            Upload(it) => call.answer(it, |it| upload::receive(&it, call)),
            ReuseFiles(it) => call.answer(it, reuse::reuse_files),
            Download(it) => call.answer(it, |it| download::send(&it, call)),

            ClaimFolder(it) => call.answer(it, folder::claim),
            FillFolder(it) => call.answer(it, folder::fill),
            FinishFolder(it) => call.answer(it, |it| outputs::finish(&it.folder, &it.outputs)),
            DescribeFolder(it) => call.answer(it, folder::describe),
            MakeSpareCopy(it) => call.answer(it, folder::make_spare_copy),
            FindCurrentTry(it) => call.answer(it, queries::current_try),
            FindChangedData(it) => call.answer(it, seal::find_changed_data),
            ListChanges(it) => call.answer(it, outputs::list_changes),
            Retire(it) => call.answer(it, |it| {
                spawner.forget_ended_supervisors();
                retirement::retire(it)
            }),

            ListCheckpoint(it) => call.answer(it, |it| checkpoint::list(&it.0)),
            SurveyCheckpoint(it) => call.answer(it, |it| checkpoint::survey_for_host(&it)),
            SnapshotCheckpoint(it) => call.answer(it, checkpoint::snapshot),
            ListOfflineSnapshots(it) => call.answer(it, |it| Ok(store::list_for_host(&it.0))),
        }
    }

    fn probe(&self, request: &Probe) -> Result<MachineFacts> {
        let facts = probe::probe(request)?;
        self.monitor.start(facts.wake_fifo.as_ref())?;
        Ok(facts)
    }
}

/// Takes over stdin and stdout, so that nothing else can read from or print into the connection.
fn take_standard_streams() -> io::Result<(File, File)> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    // A pipe that holds whole frames spares both sides most of their wake-ups.
    #[cfg(target_os = "linux")]
    for pipe in [&input, &output] {
        rustix::pipe::fcntl_setpipe_size(pipe, Frame::MAX_BODY_BYTES).ok();
    }
    Ok((input, output))
}

fn read_frame(input: &mut impl Read) -> io::Result<Frame> {
    let mut header = [0; Header::BYTES];
    input.read_exact(&mut header)?;
    let header = Header::parse(header).map_err(io::Error::other)?;
    let mut body = Buffer::with_capacity(header.body_bytes);
    body.resize(header.body_bytes, 0);
    input.read_exact(&mut body)?;
    Ok(header.with_body(body.into()))
}

fn write_frame(output: &mut File, frame: &Frame) -> io::Result<()> {
    let header = frame.header();
    let mut slices = &mut [IoSlice::new(&header), IoSlice::new(&frame.body)][..];
    while !slices.is_empty() {
        let count = output.write_vectored(slices)?;
        IoSlice::advance_slices(&mut slices, count);
    }
    Ok(())
}
