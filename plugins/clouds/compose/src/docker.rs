//! Calling Docker and Compose, and making sense of their failures.

use std::hash::{DefaultHasher, Hash, Hasher};

use schedhost_sdk::cloud::{
    Fault,
    exec::{self, Output},
};

use crate::grant::{COMPOSE_PROGRAMS, DOCKERFILE, INSTALL_SSHD};

pub type Values<'a> = &'a [(&'a str, &'a str)];

/// Of a build's or a pull's long output, the cause is in the last few.
const LINES_OF_COMPLAINT: usize = 4;

/// What a command printed, or its complaint. A Docker that cannot be reached is a fault, so a
/// complaint is about the thing that was asked for.
pub fn attempt(command: &str, values: Values) -> Result<Result<String, String>, Fault> {
    let output =
        exec::run(command, values).map_err(|fault| check_engine().err().unwrap_or(fault))?;
    if output.code == 0 {
        return Ok(Ok(output.stdout));
    }
    check_engine()?;
    Ok(Err(last_words(&output)))
}

/// For a command that has no good reason to fail.
pub fn run(command: &str, values: Values) -> Result<String, Fault> {
    attempt(command, values)?.map_err(unexpected)
}

pub fn unexpected(complaint: String) -> Fault {
    Fault::Unknown(format!("Docker says: {complaint}"))
}

pub fn last_words(Output { code, stdout, stderr }: &Output) -> String {
    let last = |text: &str| {
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(LINES_OF_COMPLAINT)..].join(" ")
    };
    match format!("{} {}", last(stdout), last(stderr)).trim() {
        "" => format!("it exited with code {code}"),
        words => words.to_owned(),
    }
}

pub fn check_engine() -> Result<(), Fault> {
    match exec::run("version", &[]).map(Output::success) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(complaint)) => Err(Fault::Denied(format!(
            "Docker does not answer ({complaint}); start it, and see that `docker ps` works for you"
        ))),
        Err(Fault::Denied(_)) => Err(Fault::Denied(
            "the program docker is not on PATH; install Docker Engine or Docker Desktop".into(),
        )),
        Err(fault) => Err(fault),
    }
}

/// Whichever Compose is installed.
pub struct Compose(&'static str);

impl Compose {
    pub fn find() -> Result<Self, Fault> {
        check_engine()?;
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

    pub fn attempt(&self, command: &str, values: Values) -> Result<Result<String, String>, Fault> {
        attempt(&format!("{} {command}", self.0), values)
    }
}

/// The tag of `image` with sshd in it, which is built unless it is there already.
pub fn image_with_sshd(image: &str) -> Result<String, Fault> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    if !image.starts_with(|c: char| c.is_ascii_alphanumeric()) || !image.chars().all(is_plain) {
        return Err(Fault::Invalid(format!("{image:?} is no name of an image, like python:3.12")));
    }
    let named = [("image", image)];
    let id = match attempt("image", &named)? {
        Ok(id) => id,
        Err(_) => {
            let cannot_pull = |why| Fault::Invalid(format!("cannot pull the image {image}: {why}"));
            attempt("pull", &named)?.map_err(cannot_pull)?;
            run("image", &named)?
        }
    };

    let mut recipe = DefaultHasher::new();
    (id, DOCKERFILE, INSTALL_SSHD).hash(&mut recipe);
    let tag = format!("{:016x}", recipe.finish());
    if attempt("image", &[("image", &format!("schedhost-sshd:{tag}"))])?.is_err() {
        attempt("derive", &[("image", image), ("tag", &tag)])?.map_err(|why| {
            Fault::Invalid(format!("cannot add sshd to the image {image}: {why}"))
        })?;
    }
    Ok(tag)
}
