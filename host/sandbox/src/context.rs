//! The host's state for one instance of a plugin, which implements the plugin's imports.

use schedhost_core::{
    Fault,
    access::{Output, Pairs, Request, Response},
};
use wasmtime::ResourceLimiter;

use crate::{
    bindings::{
        cloud::schedhost::plugin::{exec, faults, http},
        log,
    },
    call_state::CallState,
    plugin_log::{PluginLog, Stream},
    wasi::{Wasi, WasiView},
};

const MAX_TABLE_ELEMENTS: usize = 1 << 20;

pub(crate) struct Context {
    /// The number of bytes that the instance may still allocate, across all of its memories.
    memory_left: usize,
    pub plugin_log: PluginLog,
    wasi: Wasi,
    /// A cloud adapter's access to cloud I/O. It is set only during the calls that may use I/O.
    pub call_state: Option<CallState>,
}

impl Context {
    pub fn new(memory_bytes: usize, plugin_log: PluginLog, wasi: Wasi) -> Self {
        Self { memory_left: memory_bytes, plugin_log, wasi, call_state: None }
    }

    fn cloud_io(&mut self) -> Result<&mut CallState, Fault> {
        let why = "an adapter may not use http or exec in configure or get-terms";
        self.call_state.as_mut().ok_or_else(|| Fault::Invalid(why.to_owned()))
    }
}

impl WasiView for Context {
    fn wasi(&mut self) -> &mut Wasi {
        &mut self.wasi
    }

    fn write_output(&mut self, stream: Stream, bytes: &[u8]) {
        self.plugin_log.write(stream, bytes);
    }
}

impl http::Host for Context {
    fn send(&mut self, request: http::Request) -> Result<http::Response, faults::Fault> {
        let http::Request { method, url, headers, body } = request;
        let request = Request { method, url, headers, body };
        let Response { status, headers, body } = self.cloud_io()?.send(request)?;
        Ok(http::Response { status, headers, body })
    }

    fn account(&mut self) -> Result<Pairs, faults::Fault> {
        Ok(self.cloud_io()?.account()?)
    }
}

impl exec::Host for Context {
    fn run(&mut self, command: String, values: Pairs) -> Result<exec::Output, faults::Fault> {
        let Output { code, stdout, stderr } = self.cloud_io()?.run(&command, values)?;
        Ok(exec::Output { code, stdout, stderr })
    }
}

impl From<Fault> for faults::Fault {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unavailable(why) => Self::Unavailable(why),
            Fault::Busy(why) => Self::Busy(why),
            Fault::Denied(why) => Self::Denied(why),
            Fault::Invalid(why) => Self::Invalid(why),
            Fault::Unknown(why) => Self::Unknown(why),
        }
    }
}

impl log::Host for Context {
    fn log(&mut self, level: log::Level, message: String) {
        self.plugin_log.log(level, &message);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("memory limit reached")]
pub(crate) struct MemoryExhausted;

impl ResourceLimiter for Context {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.memory_left = self.memory_left.checked_sub(to - from).ok_or(MemoryExhausted)?;
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, to: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        Ok(to <= MAX_TABLE_ELEMENTS)
    }

    fn instances(&self) -> usize {
        128
    }

    fn tables(&self) -> usize {
        16
    }

    fn memories(&self) -> usize {
        8
    }
}
