//! WASI 0.2 with nothing behind it, for the runtimes of languages that expect one.
//!
//! There are no files, sockets, variables or arguments. The clocks start at zero and move only when
//! they are read or slept on, and random numbers have a fixed seed: so no call blocks, and the same
//! input gives the same answers. `wasmtime-wasi` would bring real sleeps, an async runtime, and
//! code for files and sockets that must then be kept out of reach.

use wasmtime::{
    Result, StoreContextMut, bail,
    component::{
        ComponentNamedList, ComponentType, Lift, LinkerInstance, Lower, Resource, ResourceTable,
        ResourceType, Val, types::ComponentItem,
    },
    ensure,
};

use crate::{guest::Context, journal::Stream};

/// Those of the `wasi:cli/imports` world.
pub(crate) const PACKAGES: [&str; 6] =
    ["wasi:cli", "wasi:clocks", "wasi:filesystem", "wasi:io", "wasi:random", "wasi:sockets"];
/// Handles and buffers are the host's memory, which the plugin's own limit does not cover.
const MAX_HANDLES: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
/// How far reading a clock moves it, in nanoseconds, so that a busy wait ends.
const STEP: u64 = 1000;
/// How far apart the clocks of two seeds start: an odd number of each unit of time.
const SKEW: u64 = 1_001_001_001;

pub(crate) struct Wasi {
    things: ResourceTable,
    /// Nanoseconds.
    clock: u64,
    random: fastrand::Rng,
}

/// What any handle stands for.
#[derive(Clone, Copy)]
enum Thing {
    Output(Stream),
    /// Ready at this time.
    Alarm(u64),
    /// Stdin, or the network.
    Void,
}

type Handle = Resource<Thing>;

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "the type must match WASI's")]
    LastOperationFailed(Handle),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

impl Wasi {
    pub fn new(seed: u32) -> Self {
        let mut things = ResourceTable::new();
        things.set_max_capacity(MAX_HANDLES);
        let seed = u64::from(seed);
        Self { things, clock: seed * SKEW, random: fastrand::Rng::with_seed(seed) }
    }

    fn open(&mut self, thing: Thing) -> Result<Handle> {
        let handle = self.things.push(thing);
        handle.or_else(|_| bail!("it holds over {MAX_HANDLES} WASI handles"))
    }

    fn now(&mut self) -> u64 {
        self.clock = self.clock.saturating_add(STEP);
        self.clock
    }

    fn due(&self, pollable: &Handle) -> Result<u64> {
        Ok(if let Thing::Alarm(time) = self.things.get(pollable)? { *time } else { 0 })
    }

    /// Skips to the time when the first is ready, and gives the indexes of all that then are.
    fn poll(&mut self, pollables: &[Handle]) -> Result<Vec<u32>> {
        let times = pollables.iter().map(|each| self.due(each)).collect::<Result<Vec<_>>>()?;
        let Some(&first) = times.iter().min() else { bail!("it waits for nothing, for ever") };
        self.clock = self.clock.max(first);
        Ok((0..).zip(times).filter(|&(_, time)| time <= self.clock).map(|(nth, _)| nth).collect())
    }

    fn random_bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        ensure!(count <= MAX_BYTES as u64, "it asked for {count} random bytes at once");
        let mut bytes = vec![0; count as usize];
        self.random.fill(&mut bytes);
        Ok(bytes)
    }
}

impl Datetime {
    fn after(nanoseconds: u64) -> Self {
        let span = std::time::Duration::from_nanos(nanoseconds);
        Self { seconds: span.as_secs(), nanoseconds: span.subsec_nanos() }
    }
}

/// Defines one item that a component imports from `interface`, such as `wasi:io/poll`.
pub(crate) fn link(
    linker: &mut LinkerInstance<Context>,
    interface: &str,
    name: &str,
    item: &ComponentItem,
) -> Result<()> {
    match item {
        ComponentItem::Resource(_) => {
            linker.resource(name, ResourceType::host::<Thing>(), |mut store, handle| {
                store.data_mut().wasi.things.delete(Handle::new_own(handle))?;
                Ok(())
            })
        }
        ComponentItem::ComponentFunc(_) => Function { linker, name }.define(interface),
        _ => Ok(()),
    }
}

struct Function<'a, 'b> {
    linker: &'a mut LinkerInstance<'b, Context>,
    name: &'a str,
}

impl Function<'_, '_> {
    fn define(self, interface: &str) -> Result<()> {
        let short = interface.rsplit('/').next().unwrap_or(interface);
        match (short, self.name.trim_start_matches("[method]")) {
            ("environment", "get-environment") => self.gives(Vec::<(String, String)>::new),
            ("environment", "get-arguments") => self.gives(Vec::<String>::new),
            ("environment", "initial-cwd") => self.gives(|| None::<String>),
            ("preopens", "get-directories") => self.gives(Vec::<(Handle, String)>::new),
            ("terminal-stdin" | "terminal-stdout" | "terminal-stderr", _) => {
                self.gives(|| None::<Handle>)
            }
            ("exit", _) => self.traps("it exited".into()),

            ("stdin" | "instance-network", _) => self.opens(Thing::Void),
            ("stdout", _) => self.opens(Thing::Output(Stream::Out)),
            ("stderr", _) => self.opens(Thing::Output(Stream::Err)),
            ("streams", method) => self.define_stream(method),
            ("tcp-create-socket" | "udp-create-socket", _)
            | ("ip-name-lookup", "resolve-addresses") => self.denies(),

            ("monotonic-clock", "now") => self.does(|wasi, ()| Ok(wasi.now())),
            ("monotonic-clock", "resolution") => self.gives(|| STEP),
            ("monotonic-clock", "subscribe-instant") => {
                self.does(|wasi, (time,)| wasi.open(Thing::Alarm(time)))
            }
            ("monotonic-clock", "subscribe-duration") => {
                self.does(|wasi, (span,)| wasi.open(Thing::Alarm(wasi.clock.saturating_add(span))))
            }
            ("wall-clock", "now") => self.does(|wasi, ()| Ok(Datetime::after(wasi.now()))),
            ("wall-clock", "resolution") => self.gives(|| Datetime::after(STEP)),
            ("poll", "poll") => self.does(|wasi, (all,): (Vec<Handle>,)| wasi.poll(&all)),
            ("poll", "pollable.ready") => {
                self.does(|wasi, (pollable,)| Ok(wasi.due(&pollable)? <= wasi.now()))
            }
            ("poll", "pollable.block") => self.linker.func_wrap(self.name, |mut store, (one,)| {
                store.data_mut().wasi.poll(&[one]).map(drop)
            }),

            (_, "get-random-bytes" | "get-insecure-random-bytes") => {
                self.does(|wasi, (count,)| wasi.random_bytes(count))
            }
            (_, "get-random-u64" | "get-insecure-random-u64") => {
                self.does(|wasi, ()| Ok(wasi.random.u64(..)))
            }
            (_, "insecure-seed") => {
                self.does(|wasi, ()| Ok((wasi.random.u64(..), wasi.random.u64(..))))
            }
            // What is left needs a file or a socket, and there is no way to come by one.
            (_, name) => {
                let why = format!("it called {name} of {interface}, which plugins do not have");
                self.traps(why)
            }
        }
    }

    fn define_stream(self, method: &str) -> Result<()> {
        type Outcome<T> = Result<T, StreamError>;
        const DONE: Outcome<()> = Ok(());
        let method = method.split_once('.').map_or(method, |(_, method)| method);
        match method.trim_start_matches("blocking-").trim_end_matches("-and-flush") {
            "write" => self.linker.func_wrap(
                self.name,
                |mut store: StoreContextMut<Context>, (stream, bytes): (Handle, Vec<u8>)| {
                    ensure!(bytes.len() <= MAX_BYTES, "it wrote more than check-write permits");
                    let Context { wasi, journal, .. } = store.data_mut();
                    if let Thing::Output(stream) = wasi.things.get(&stream)? {
                        journal.write(*stream, &bytes);
                    }
                    Ok((DONE,))
                },
            ),
            "check-write" => self.does(|_, _: (Handle,)| Ok(Outcome::Ok(MAX_BYTES as u64))),
            "flush" => self.does(|_, _: (Handle,)| Ok(DONE)),
            "write-zeroes" => self.does(|_, _: (Handle, u64)| Ok(DONE)),
            "subscribe" => self.does(|wasi, _: (Handle,)| wasi.open(Thing::Alarm(0))),
            "read" => self.finds_closed::<(Handle, u64), Vec<u8>>(),
            "skip" => self.finds_closed::<(Handle, u64), u64>(),
            "splice" => self.finds_closed::<(Handle, Handle, u64), u64>(),
            _ => self.traps(format!("it called {method} on a stream, which plugins cannot")),
        }
    }

    fn does<Params, Answer>(
        self,
        body: impl Fn(&mut Wasi, Params) -> Result<Answer> + Send + Sync + 'static,
    ) -> Result<()>
    where
        Params: ComponentNamedList + Lift + 'static,
        Answer: Lower + 'static,
    {
        self.linker.func_wrap(self.name, move |mut store, params| {
            Ok((body(&mut store.data_mut().wasi, params)?,))
        })
    }

    fn gives<Answer: Lower + 'static>(self, answer: fn() -> Answer) -> Result<()> {
        self.does(move |_, ()| Ok(answer()))
    }

    fn opens(self, thing: Thing) -> Result<()> {
        self.does(move |wasi, ()| wasi.open(thing))
    }

    fn finds_closed<Params, Answer>(self) -> Result<()>
    where
        Params: ComponentNamedList + Lift + 'static,
        Answer: Lower + 'static,
    {
        self.does(|_, _: Params| Ok(Err::<Answer, _>(StreamError::Closed)))
    }

    fn denies(self) -> Result<()> {
        self.linker.func_new(self.name, |_, _, _, answers| {
            answers.fill(Val::Result(Err(Some(Box::new(Val::Enum("access-denied".into()))))));
            Ok(())
        })
    }

    fn traps(self, why: String) -> Result<()> {
        self.linker.func_new(self.name, move |_, _, _, _| bail!("{why}"))
    }
}
