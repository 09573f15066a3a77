//! A stub implementation of WASI 0.2, for the runtimes of languages that expect WASI.
//!
//! There are no files, sockets, environment variables or arguments. The clocks start at zero and
//! advance only when the plugin reads them or sleeps, and random numbers have a fixed seed. So no
//! call blocks, and the same input produces the same output. `wasmtime-wasi` would add real sleeps,
//! an async runtime, and code for files and sockets that would have to be kept from plugins.

use wasmtime::{
    Result, StoreContextMut, bail,
    component::{
        ComponentNamedList, ComponentType, Lift, LinkerInstance, Lower, Resource, ResourceTable,
        ResourceType, Val, types::ComponentItem,
    },
    ensure,
};

use crate::plugin_log::Stream;

/// The packages of the `wasi:cli/imports` world.
pub(crate) const PACKAGES: [&str; 6] =
    ["wasi:cli", "wasi:clocks", "wasi:filesystem", "wasi:io", "wasi:random", "wasi:sockets"];
/// Handles and buffers use the host's memory, which the plugin's memory limit does not cover.
const MAX_HANDLES: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
/// The number of nanoseconds by which each read advances the clock, so that a busy wait ends.
const CLOCK_STEP: u64 = 1000;
/// The difference between the starting clocks of consecutive seeds, in nanoseconds. It is an odd
/// number of seconds, of milliseconds, of microseconds and of nanoseconds.
const CLOCK_OFFSET_PER_SEED: u64 = 1_001_001_001;

/// What the WASI functions need from the data of an instance's store.
pub(crate) trait WasiView: Send + 'static {
    fn wasi(&mut self) -> &mut Wasi;

    /// Receives what the plugin writes to stdout or stderr.
    fn write_output(&mut self, stream: Stream, bytes: &[u8]);
}

pub(crate) struct Wasi {
    resources: ResourceTable,
    /// The virtual time, in nanoseconds.
    clock: u64,
    random: fastrand::Rng,
}

/// The resource that a handle refers to. One type serves for all of WASI's resources.
#[derive(Clone, Copy)]
enum StubResource {
    Output(Stream),
    /// A pollable that becomes ready at this time.
    Timer(u64),
    /// A placeholder for stdin or the network.
    Empty,
}

type Handle = Resource<StubResource>;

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
        let mut resources = ResourceTable::new();
        resources.set_max_capacity(MAX_HANDLES);
        let seed = u64::from(seed);
        Self {
            resources,
            clock: seed * CLOCK_OFFSET_PER_SEED,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn open(&mut self, resource: StubResource) -> Result<Handle> {
        let handle = self.resources.push(resource);
        handle.or_else(|_| bail!("it holds over {MAX_HANDLES} WASI handles"))
    }

    fn now(&mut self) -> u64 {
        self.clock = self.clock.saturating_add(CLOCK_STEP);
        self.clock
    }

    fn ready_time(&self, pollable: &Handle) -> Result<u64> {
        Ok(if let StubResource::Timer(time) = self.resources.get(pollable)? { *time } else { 0 })
    }

    /// Advances the clock until the first pollable is ready, and returns the indexes of all the
    /// pollables that are ready by then.
    fn poll(&mut self, pollables: &[Handle]) -> Result<Vec<u32>> {
        let times = pollables
            .iter()
            .map(|pollable| self.ready_time(pollable))
            .collect::<Result<Vec<_>>>()?;
        let Some(&first) = times.iter().min() else {
            bail!("it polled an empty list, which would block forever")
        };
        self.clock = self.clock.max(first);
        Ok((0..)
            .zip(times)
            .filter(|&(_, time)| time <= self.clock)
            .map(|(index, _)| index)
            .collect())
    }

    fn random_bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        ensure!(count <= MAX_BYTES as u64, "it asked for {count} random bytes at once");
        let mut bytes = vec![0; count as usize];
        self.random.fill(&mut bytes);
        Ok(bytes)
    }
}

impl Datetime {
    fn from_nanos(nanoseconds: u64) -> Self {
        let duration = std::time::Duration::from_nanos(nanoseconds);
        Self { seconds: duration.as_secs(), nanoseconds: duration.subsec_nanos() }
    }
}

/// Defines one item that a component imports from `interface`, such as `wasi:io/poll`.
pub(crate) fn link<T: WasiView>(
    linker: &mut LinkerInstance<T>,
    interface: &str,
    name: &str,
    item: &ComponentItem,
) -> Result<()> {
    match item {
        ComponentItem::Resource(_) => {
            linker.resource(name, ResourceType::host::<StubResource>(), |mut store, handle| {
                store.data_mut().wasi().resources.delete(Handle::new_own(handle))?;
                Ok(())
            })
        }
        ComponentItem::ComponentFunc(_) => FunctionLinker { linker, name }.define(interface),
        _ => Ok(()),
    }
}

struct FunctionLinker<'a, 'b, T: WasiView> {
    linker: &'a mut LinkerInstance<'b, T>,
    name: &'a str,
}

impl<T: WasiView> FunctionLinker<'_, '_, T> {
    fn define(self, interface: &str) -> Result<()> {
        let short_name = interface.rsplit('/').next().unwrap_or(interface);
        match (short_name, self.name.trim_start_matches("[method]")) {
            ("environment", "get-environment") => {
                self.define_constant(Vec::<(String, String)>::new)
            }
            ("environment", "get-arguments") => self.define_constant(Vec::<String>::new),
            ("environment", "initial-cwd") => self.define_constant(|| None::<String>),
            ("preopens", "get-directories") => self.define_constant(Vec::<(Handle, String)>::new),
            ("terminal-stdin" | "terminal-stdout" | "terminal-stderr", _) => {
                self.define_constant(|| None::<Handle>)
            }
            ("exit", _) => self.define_trap("it exited".into()),

            ("stdin" | "instance-network", _) => self.define_opener(StubResource::Empty),
            ("stdout", _) => self.define_opener(StubResource::Output(Stream::Out)),
            ("stderr", _) => self.define_opener(StubResource::Output(Stream::Err)),
            ("streams", method) => self.define_stream(method),
            ("tcp-create-socket" | "udp-create-socket", _)
            | ("ip-name-lookup", "resolve-addresses") => self.define_access_denied(),

            ("monotonic-clock", "now") => self.define_with(|wasi, ()| Ok(wasi.now())),
            ("monotonic-clock", "resolution") => self.define_constant(|| CLOCK_STEP),
            ("monotonic-clock", "subscribe-instant") => {
                self.define_with(|wasi, (time,)| wasi.open(StubResource::Timer(time)))
            }
            ("monotonic-clock", "subscribe-duration") => self.define_with(|wasi, (duration,)| {
                wasi.open(StubResource::Timer(wasi.clock.saturating_add(duration)))
            }),
            ("wall-clock", "now") => {
                self.define_with(|wasi, ()| Ok(Datetime::from_nanos(wasi.now())))
            }
            ("wall-clock", "resolution") => {
                self.define_constant(|| Datetime::from_nanos(CLOCK_STEP))
            }
            ("poll", "poll") => {
                self.define_with(|wasi, (pollables,): (Vec<Handle>,)| wasi.poll(&pollables))
            }
            ("poll", "pollable.ready") => {
                self.define_with(|wasi, (pollable,)| Ok(wasi.ready_time(&pollable)? <= wasi.now()))
            }
            ("poll", "pollable.block") => {
                self.linker.func_wrap(self.name, |mut store, (pollable,)| {
                    store.data_mut().wasi().poll(&[pollable]).map(drop)
                })
            }

            (_, "get-random-bytes" | "get-insecure-random-bytes") => {
                self.define_with(|wasi, (count,)| wasi.random_bytes(count))
            }
            (_, "get-random-u64" | "get-insecure-random-u64") => {
                self.define_with(|wasi, ()| Ok(wasi.random.u64(..)))
            }
            (_, "insecure-seed") => {
                self.define_with(|wasi, ()| Ok((wasi.random.u64(..), wasi.random.u64(..))))
            }
            // The remaining functions need a file or a socket, which a plugin cannot obtain.
            (_, name) => {
                let why = format!("it called {name} of {interface}, which plugins do not have");
                self.define_trap(why)
            }
        }
    }

    fn define_stream(self, method: &str) -> Result<()> {
        type Outcome<Value> = Result<Value, StreamError>;
        const DONE: Outcome<()> = Ok(());
        let method = method.split_once('.').map_or(method, |(_, method)| method);
        match method.trim_start_matches("blocking-").trim_end_matches("-and-flush") {
            "write" => self.linker.func_wrap(
                self.name,
                |mut store: StoreContextMut<T>, (stream, bytes): (Handle, Vec<u8>)| {
                    ensure!(bytes.len() <= MAX_BYTES, "it wrote more than check-write permits");
                    let view = store.data_mut();
                    if let StubResource::Output(stream) = *view.wasi().resources.get(&stream)? {
                        view.write_output(stream, &bytes);
                    }
                    Ok((DONE,))
                },
            ),
            "check-write" => self.define_with(|_, _: (Handle,)| Ok(Outcome::Ok(MAX_BYTES as u64))),
            "flush" => self.define_with(|_, _: (Handle,)| Ok(DONE)),
            "write-zeroes" => self.define_with(|_, _: (Handle, u64)| Ok(DONE)),
            "subscribe" => self.define_with(|wasi, _: (Handle,)| wasi.open(StubResource::Timer(0))),
            "read" => self.define_closed_stream::<(Handle, u64), Vec<u8>>(),
            "skip" => self.define_closed_stream::<(Handle, u64), u64>(),
            "splice" => self.define_closed_stream::<(Handle, Handle, u64), u64>(),
            _ => self.define_trap(format!("it called {method} on a stream, which plugins cannot")),
        }
    }

    fn define_with<Params, Return>(
        self,
        body: impl Fn(&mut Wasi, Params) -> Result<Return> + Send + Sync + 'static,
    ) -> Result<()>
    where
        Params: ComponentNamedList + Lift + 'static,
        Return: Lower + 'static,
    {
        self.linker.func_wrap(self.name, move |mut store, params| {
            Ok((body(store.data_mut().wasi(), params)?,))
        })
    }

    fn define_constant<Return: Lower + 'static>(self, value: fn() -> Return) -> Result<()> {
        self.define_with(move |_, ()| Ok(value()))
    }

    fn define_opener(self, resource: StubResource) -> Result<()> {
        self.define_with(move |wasi, ()| wasi.open(resource))
    }

    fn define_closed_stream<Params, Return>(self) -> Result<()>
    where
        Params: ComponentNamedList + Lift + 'static,
        Return: Lower + 'static,
    {
        self.define_with(|_, _: Params| Ok(Err::<Return, _>(StreamError::Closed)))
    }

    fn define_access_denied(self) -> Result<()> {
        self.linker.func_new(self.name, |_, _, _, results| {
            results.fill(Val::Result(Err(Some(Box::new(Val::Enum("access-denied".into()))))));
            Ok(())
        })
    }

    fn define_trap(self, why: String) -> Result<()> {
        self.linker.func_new(self.name, move |_, _, _, _| bail!("{why}"))
    }
}
