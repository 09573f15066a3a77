//! Asks git about a project's commit and tracked files.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use schedhost_core::Revision;

/// Returns `None` outside a repository, before the first commit, and where git is not installed.
pub fn revision(project: &Path) -> Option<Revision> {
    // Untracked files are sent with a job, so they make the tree dirty whatever git's config says.
    let status =
        git(project, &["status", "--porcelain=v2", "--branch", "--untracked-files=normal", "."])?;
    let commit = status.lines().find_map(|line| line.strip_prefix("# branch.oid "))?;
    // A project in an ignored folder, such as one below a dotfiles repository, is in no commit.
    if commit == "(initial)" || git(project, &["check-ignore", "--quiet", "."]).is_some() {
        return None;
    }
    let description = git(project, &["describe", "--tags", "--long", "--match=*[0-9]*"]);
    Some(Revision {
        commit: commit.to_owned(),
        dirty: status.lines().any(|line| !line.starts_with('#')),
        description: description.map(|text| text.trim().to_owned()),
    })
}

/// Returns the files that git tracks although its ignore files match them. The paths are relative
/// to the project's folder.
pub fn tracked_but_ignored(project: &Path) -> BTreeSet<PathBuf> {
    let listed = git(project, &["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]);
    listed.unwrap_or_default().split_terminator('\0').map(PathBuf::from).collect()
}

fn git(project: &Path, arguments: &[&str]) -> Option<String> {
    if !project.ancestors().any(|folder| folder.join(".git").exists()) {
        return None;
    }
    let mut command = Command::new("git");
    // Without this flag, `git status` takes the index lock and can fail the user's own commands.
    command.arg("--no-optional-locks").args(arguments);
    let output = command.current_dir(project).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
