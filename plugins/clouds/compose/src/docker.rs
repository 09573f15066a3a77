//! Runs Docker and Compose commands, and classifies their failures.

use std::hash::{DefaultHasher, Hash, Hasher};

use schedhost_sdk::cloud::{
    Fault,
    exec::{self, Output},
};

use crate::grant::{COMPOSE_PROGRAMS, DOCKERFILE, INSTALL_SSHD};

pub type Values<'a> = &'a [(&'a str, &'a str)];

/// How many final lines of output an error quotes. A build or a pull prints the cause last.
const ERROR_LINES: usize = 4;

/// Runs a command, and returns its output or its error text. An unreachable Docker is the outer
/// fault, so the inner error is always about the thing that was asked for.
pub fn try_run(command: &str, values: Values) -> Result<Result<String, String>, Fault> {
    let output =
        exec::run(command, values).map_err(|fault| check_docker().err().unwrap_or(fault))?;
    if output.code == 0 {
        return Ok(Ok(output.stdout));
    }
    check_docker()?;
    Ok(Err(error_summary(&output)))
}

/// Runs a command that is not expected to fail, and returns its output.
pub fn run(command: &str, values: Values) -> Result<String, Fault> {
    try_run(command, values)?.map_err(unexpected)
}

pub fn unexpected(message: String) -> Fault {
    Fault::Unknown(format!("Docker says: {message}"))
}

pub fn error_summary(Output { code, stdout, stderr }: &Output) -> String {
    let last = |text: &str| {
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(ERROR_LINES)..].join(" ")
    };
    match format!("{} {}", last(stdout), last(stderr)).trim() {
        "" => format!("it exited with code {code}"),
        words => words.to_owned(),
    }
}

pub fn check_docker() -> Result<(), Fault> {
    match exec::run("version", &[]).map(Output::success) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(message)) => Err(Fault::Denied(format!(
            "Docker does not answer ({message}); start it, and see that `docker ps` works for you"
        ))),
        Err(Fault::Denied(_)) => Err(Fault::Denied(
            "the program docker is not on PATH; install Docker Engine or Docker Desktop".into(),
        )),
        Err(fault) => Err(fault),
    }
}

/// The Compose program that is installed.
pub struct Compose(&'static str);

impl Compose {
    pub fn find() -> Result<Self, Fault> {
        check_docker()?;
        for program in COMPOSE_PROGRAMS {
            match exec::run(&format!("{program} version"), &[]) {
                Ok(Output { code: 0, .. }) => return Ok(Self(program)),
                Ok(_) | Err(Fault::Denied(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        let why = "neither `docker compose` nor `docker-compose` works; install Docker Compose";
        Err(Fault::Denied(why.into()))
    }

    pub fn try_run(&self, command: &str, values: Values) -> Result<Result<String, String>, Fault> {
        try_run(&format!("{} {command}", self.0), values)
    }
}

/// Returns the tag of an image that adds sshd to `image`, and builds that image if it is missing.
pub fn image_with_sshd(image: &str) -> Result<String, Fault> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    if !image.starts_with(|c: char| c.is_ascii_alphanumeric()) || !image.chars().all(is_plain) {
        return Err(Fault::Invalid(format!(
            "{image:?} is not a valid image name, like python:3.12"
        )));
    }
    let named = [("image", image)];
    let id = match try_run("image", &named)? {
        Ok(id) => id,
        Err(_) => {
            let cannot_pull = |why| Fault::Invalid(format!("cannot pull the image {image}: {why}"));
            try_run("pull", &named)?.map_err(cannot_pull)?;
            run("image", &named)?
        }
    };

    let mut recipe = DefaultHasher::new();
    (id, DOCKERFILE, INSTALL_SSHD).hash(&mut recipe);
    let tag = format!("{:016x}", recipe.finish());
    if try_run("image", &[("image", &format!("schedhost-sshd:{tag}"))])?.is_err() {
        try_run("derive", &[("image", image), ("tag", &tag)])?.map_err(|why| {
            Fault::Invalid(format!("cannot add sshd to the image {image}: {why}"))
        })?;
    }
    Ok(tag)
}
