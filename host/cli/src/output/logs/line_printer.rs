//! Prints the bytes of one log, either unchanged or as whole lines with a prefix.

use std::io::{self, Write};

use schedhost_api::views::OutputStream;

use crate::output::terminal::{Stderr, Stdout, sanitize};

/// A longer line is printed in pieces, so that a log without line ends cannot fill the memory.
const MAX_LINE_BYTES: usize = 256 << 10;

/// Whether the program that reads the output is still there.
#[derive(Clone, Copy, PartialEq)]
pub enum Pipe {
    Open,
    Closed,
}

pub struct LinePrinter {
    pipe: Pipe,
    target: OutputStream,
    /// The text put before each line. With `None`, the bytes pass unchanged.
    prefix: Option<String>,
    /// The current line, whose end has not arrived yet.
    partial: Vec<u8>,
}

impl LinePrinter {
    pub fn new(target: OutputStream, prefix: Option<String>) -> Self {
        Self { pipe: Pipe::Open, target, prefix, partial: Vec::new() }
    }

    pub fn pipe(&self) -> Pipe {
        self.pipe
    }

    pub fn print(&mut self, bytes: &[u8]) {
        let Some(prefix) = &self.prefix else { return self.write(bytes) };
        let mut text = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(piece.strip_suffix(b"\n").unwrap_or(piece));
            if self.partial.len() > MAX_LINE_BYTES {
                let line = self.partial.trim_ascii_end();
                let last_redraw = line.iter().rposition(|&byte| byte == b'\r').unwrap_or(0);
                self.partial.drain(..last_redraw);
            }
            if piece.ends_with(b"\n") || self.partial.len() > MAX_LINE_BYTES {
                text.extend([prefix.as_bytes(), last_drawn(&self.partial), b"\n"].concat());
                self.partial.clear();
            }
        }
        self.write(&text);
    }

    /// Prints the last line, if it has no line end.
    pub fn finish(&mut self) {
        if !self.partial.is_empty() {
            self.print(b"\n");
        }
    }

    /// Returns the current line if it is being redrawn, as a progress bar is.
    pub fn redrawn_line(&self) -> Option<String> {
        self.partial.contains(&b'\r').then(|| {
            let line = String::from_utf8_lossy(last_drawn(&self.partial));
            sanitize(&console::strip_ansi_codes(&line))
        })
    }

    /// Writes the bytes. A terminal that has gone or a full disk must not end a run, so only a closed
    /// pipe is remembered.
    fn write(&mut self, bytes: &[u8]) {
        let written = match self.target {
            OutputStream::Stdout => Stdout.write_all(bytes),
            OutputStream::Stderr => Stderr.write_all(bytes),
        };
        if written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            self.pipe = Pipe::Closed;
        }
    }
}

/// Returns the last version of a line that was redrawn with carriage returns.
fn last_drawn(line: &[u8]) -> &[u8] {
    line.rsplit(|&byte| byte == b'\r').find(|text| !text.is_empty()).unwrap_or_default()
}
