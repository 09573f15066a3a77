//! `completions` prints a shell's completion script.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{args::Cli, output::terminal::Stdout};

pub fn print(shell: Shell) -> io::Result<()> {
    // The script is buffered, because the generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "schedhost", &mut script);
    Stdout.write_all(&script)
}
