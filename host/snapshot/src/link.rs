//! Checks whether a path or a link stays inside a folder, and makes link targets relative.

use std::path::{Component, Path, PathBuf};

/// Returns `path` with `.` and `..` resolved, or `None` if it is absolute or goes above its start.
pub fn confine(path: &Path) -> Option<PathBuf> {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normalized.push(name),
            Component::CurDir => {}
            Component::ParentDir => {
                if !normalized.pop() {
                    return None;
                }
            }
            _ => return None,
        }
    }
    Some(normalized)
}

/// Rewrites the `target` of a link in `folder` so that the link works wherever the project is put.
/// Returns `None` if the target is outside `project`, which must be a canonical path.
pub fn portable(project: &Path, folder: &Path, target: &Path) -> Option<PathBuf> {
    if confine(&folder.join(target)).is_some() {
        return Some(target.to_owned());
    }
    // The target may reach the project under another name, such as /tmp for /private/tmp.
    let absolute = project.join(folder).join(target);
    let is_project = |path: &&Path| path.canonicalize().is_ok_and(|path| path == project);
    let inside = absolute.strip_prefix(absolute.ancestors().find(is_project)?).ok()?;
    confine(inside)?;
    Some(relative(folder, inside))
}

/// Returns the path from `folder` to `inside`. Both must be relative to the same folder.
pub fn relative(folder: &Path, inside: &Path) -> PathBuf {
    let shared = folder.iter().zip(inside).take_while(|(ours, theirs)| ours == theirs).count();
    let up = folder.iter().skip(shared).map(|_| Component::ParentDir);
    let relative: PathBuf = up.chain(inside.components().skip(shared)).collect();
    if relative.as_os_str().is_empty() { ".".into() } else { relative }
}
