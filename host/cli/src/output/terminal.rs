//! Writes to stdout and stderr. A closed terminal must not end a run, so nothing here panics.

use std::{
    env,
    fmt::{Debug, Display},
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use schedhost_core::is_control;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{EnvFilter, Layer, layer::Context, prelude::*};

const LOG_VARIABLE: &str = "SCHEDHOST_LOG";

/// The progress bars. They are hidden while anything else is written to the terminal.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Prints a result on stdout.
pub fn print(text: impl Display) -> io::Result<()> {
    Stdout.write_all(format!("{text}\n").as_bytes())
}

/// Treats a closed stdout as success. A command whose exit code is its result needs this, because
/// `main` exits with 0 after a broken pipe.
pub fn ignore_closed_pipe(printed: io::Result<()>) -> io::Result<()> {
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Prints progress or a diagnostic on stderr.
pub fn say(text: impl Display) {
    Stderr.write_all(format!("{text}\n").as_bytes()).ok();
}

pub fn warn(text: impl Display) {
    say(format_args!("{} {text}", console::style("warning:").for_stderr().yellow().bold()));
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn width() -> usize {
    console::Term::stderr().size_checked().map_or(100, |(_, columns)| columns.into())
}

/// Replaces the control characters that could drive a terminal, in text that may have come from a
/// machine or a plugin.
pub fn sanitize(text: &str) -> String {
    text.replace(|c| is_control(c) && c != '\n' && c != '\t', " ")
}

/// Sets up logging. SCHEDHOST_LOG takes `tracing` directives, such as `debug`. The log of a
/// scheduler in the background keeps its timestamps, because it is read later.
pub fn start_tracing(trace: bool, is_in_background: bool) {
    let default = if trace { "schedhost=info" } else { "schedhost=warn" };
    if !trace && !is_in_background && env::var_os(LOG_VARIABLE).is_none() {
        tracing_subscriber::registry().with(EnvFilter::new(default)).with(PlainWarnings).init();
        return;
    }
    let filter = EnvFilter::try_from_env(LOG_VARIABLE).unwrap_or_else(|_| EnvFilter::new(default));
    let format = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    format.with_ansi(console::colors_enabled_stderr()).with_writer(|| Stderr).init();
}

/// Prints each logged event like any other warning. Its fields, such as `plugin fifo`, come first.
struct PlainWarnings;

impl<S: Subscriber> Layer<S> for PlainWarnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut subjects = String::new();
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let value = format!("{value:?}");
            match field.name() {
                "message" => message = value,
                name => subjects += &format!("{name} {}: ", value.trim_matches('"')),
            }
        });
        warn(sanitize(&format!("{subjects}{message}")));
    }
}

pub struct Stdout;
pub struct Stderr;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_through(io::stdout(), bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_through(io::stderr(), bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes and flushes the bytes. The bars' lock is held only for a terminal, because a pipe may
/// block forever and the scheduler's log needs that lock.
fn write_through(mut stream: impl Write + IsTerminal, bytes: &[u8]) -> io::Result<usize> {
    let is_terminal = stream.is_terminal();
    let mut write = || stream.write_all(bytes).and_then(|()| stream.flush()).map(|()| bytes.len());
    if is_terminal { BARS.suspend(write) } else { write() }
}
