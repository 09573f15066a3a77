//! Whether a path or a link stays inside a folder.

use std::path::{Component, Path, PathBuf};

/// `path` without `.` and `..`, unless it is absolute or climbs above its start.
pub fn confine(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return None,
        }
    }
    Some(plain)
}

/// The `target` of a link in `folder`, spelled so that it works wherever the project is put.
/// `None` if it lies outside `project`, which is canonical.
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

/// The path that leads from `folder` to `inside`. Both start from the same folder.
pub fn relative(folder: &Path, inside: &Path) -> PathBuf {
    let shared = folder.iter().zip(inside).take_while(|(ours, theirs)| ours == theirs).count();
    let up = folder.iter().skip(shared).map(|_| Component::ParentDir);
    let relative: PathBuf = up.chain(inside.components().skip(shared)).collect();
    if relative.as_os_str().is_empty() { ".".into() } else { relative }
}
