//! Reads and writes the files in the folder of GPU claims.
//!
//! Every user may write to the folder. So no link is followed, no existing file is opened for
//! writing, and no wait for another process is unlimited.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    process, thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, CWD, Dir, FlockOperation, Mode, OFlags, flock, openat, unlinkat},
    io::Errno,
};
use schedhost_protocol::{
    Failure,
    gpu_claims::{ForeignClaim, Gpu},
};
use serde::{Deserialize, Serialize};

use super::location::{FOLDER_VARIABLE, Location};
use crate::{
    failure::{Context, Result},
    files::basic,
    process::table,
};

const FILE_PREFIX: &str = "claim-";
const MAX_FILES: usize = 4096;
const MAX_FILE_BYTES: u64 = 64 << 10;
const TURN_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_RETRY_PAUSE: Duration = Duration::from_millis(2);

/// What a claim file says. All users can read it, so it holds nothing private. Agents of other
/// releases read it too, so it may only grow.
#[derive(Clone, Serialize, Deserialize)]
pub struct GpuClaim {
    pub scheduler_id: String,
    /// This tells apart machines that have the same host name and share a home folder.
    pub boot_id: String,
    pub job: u64,
    pub user: String,
    pub gpus: Vec<Gpu>,
}

impl GpuClaim {
    fn has(&self, gpu: &Gpu) -> bool {
        self.gpus.iter().any(|claimed| claimed.is_same(gpu))
    }
}

/// All that a process needs to take a claim.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimRequest {
    pub location: Location,
    pub claim: GpuClaim,
    pub ignores_others: bool,
}

pub enum Outcome {
    Held(HeldClaim),
    Refused(ForeignClaim),
}

/// A claim that lasts until this is dropped, or until its process dies.
pub struct HeldClaim {
    folder: File,
    name: String,
    file: File,
}

impl HeldClaim {
    /// Returns whether the file is still there. A program that cleans `/tmp` may have removed it.
    pub fn exists(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() > 0)
    }
}

impl Drop for HeldClaim {
    fn drop(&mut self) {
        // Closing the file is not enough, because a child that is just being started shares it.
        flock(&self.file, FlockOperation::Unlock).ok();
        unlinkat(&self.folder, self.name.as_str(), AtFlags::empty()).ok();
    }
}

/// Claims all of the request's GPUs, or none of them.
pub fn take(request: &ClaimRequest) -> Result<Outcome> {
    let path = &request.location.path;
    let taken = create(&request.location).and_then(|folder| {
        let has_turn = lock_within(&folder, TURN_TIMEOUT).is_ok();
        if has_turn {
            remove_stale_files(&folder);
        }
        let outcome = take_in(&folder, request);
        flock(&folder, FlockOperation::Unlock).ok();
        outcome
    });
    taken.cannot("write to", path).map_err(|failure| {
        Failure::new(format!("{failure}; repair that folder, or set {FOLDER_VARIABLE} there"))
    })
}

/// Returns the claims that are held now.
pub fn list(location: &Location) -> Vec<GpuClaim> {
    open(location).map(|folder| read_all(&folder, None)).unwrap_or_default()
}

fn take_in(folder: &File, request: &ClaimRequest) -> io::Result<Outcome> {
    if let Some(conflict) = find_conflict(request, &read_all(folder, None)) {
        return Ok(Outcome::Refused(conflict));
    }
    let held = write(folder, &request.claim)?;
    // If two processes get here at once, at least one of them now sees the other's file. The lock
    // on the folder only keeps both from giving up.
    Ok(match find_conflict(request, &read_all(folder, Some(&held.name))) {
        Some(conflict) => Outcome::Refused(conflict),
        None => Outcome::Held(held),
    })
}

/// A GPU that the request's own scheduler holds is no conflict, since that scheduler shares it out.
fn find_conflict(request: &ClaimRequest, claims: &[GpuClaim]) -> Option<ForeignClaim> {
    if request.ignores_others {
        return None;
    }
    request.claim.gpus.iter().find_map(|gpu| {
        let mut owners = claims.iter().filter(|claim| claim.has(gpu));
        if owners.clone().any(|owner| owner.scheduler_id == request.claim.scheduler_id) {
            return None;
        }
        let owner = owners.next()?;
        Some(ForeignClaim { gpu: gpu.clone(), job: owner.job, user: owner.user.clone() })
    })
}

fn open(location: &Location) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(CWD, &location.path, flags, Mode::empty())?.into())
}

fn create(location: &Location) -> io::Result<File> {
    if let Some(parent) = location.path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    }
    let is_new = match fs::create_dir(&location.path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
        created => created.map(|()| true)?,
    };
    let folder = open(location)?;
    if is_new {
        let mode = if location.is_shared { 0o1777 } else { 0o700 };
        // Some file systems have no modes.
        folder.set_permissions(Permissions::from_mode(mode)).ok();
    }
    Ok(folder)
}

fn lock_within(file: &File, timeout: Duration) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match flock(file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if began.elapsed() < timeout => thread::sleep(LOCK_RETRY_PAUSE),
            outcome => return Ok(outcome?),
        }
    }
}

fn write(folder: &File, claim: &GpuClaim) -> io::Result<HeldClaim> {
    let name = format!("{FILE_PREFIX}{}-{}", process::id(), basic::now().as_nanos());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let own_folder = folder.try_clone()?;
    let file = openat(folder, name.as_str(), flags, Mode::RUSR | Mode::WUSR)?.into();
    let mut held = HeldClaim { folder: own_folder, name, file };
    // A reader locks the file for a moment to test it.
    lock_within(&held.file, TURN_TIMEOUT)?;
    held.file.set_permissions(Permissions::from_mode(0o644)).ok();
    held.file.write_all(&serde_json::to_vec(claim)?)?;
    Ok(held)
}

fn file_names(folder: &File) -> Vec<String> {
    let entries = Dir::read_from(folder).into_iter().flatten().map_while(|entry| entry.ok());
    let names = entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
    names.filter(|name| name.starts_with(FILE_PREFIX)).take(MAX_FILES).collect()
}

/// Opens a claim file, unless nobody holds it.
fn open_if_held(folder: &File, name: &str) -> io::Result<Option<File>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(folder, name, flags, Mode::empty())?);
    let is_held = file.metadata()?.is_file()
        && flock(&file, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK);
    Ok(is_held.then_some(file))
}

fn read_all(folder: &File, except: Option<&str>) -> Vec<GpuClaim> {
    let read = |name: &String| -> Option<GpuClaim> {
        let file = open_if_held(folder, name).ok()??;
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok()
    };
    let mut names = file_names(folder);
    names.retain(|name| Some(name.as_str()) != except);
    names.sort();
    names.iter().filter_map(read).filter(|claim| claim.boot_id == table::boot_id()).collect()
}

/// Another user's files cannot be removed, and do no harm until that user's next claim does so.
fn remove_stale_files(folder: &File) {
    for name in file_names(folder) {
        if matches!(open_if_held(folder, &name), Ok(None)) {
            unlinkat(folder, name.as_str(), AtFlags::empty()).ok();
        }
    }
}
