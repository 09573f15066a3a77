//! Expands paths with the wildcards `*` and `?`, as a shell does.

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use super::basic::children;

/// Returns the existing paths that match `pattern`, which is relative to `base`, in order.
pub fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = vec![base.to_owned()];
    for part in Path::new(pattern) {
        let text = part.to_string_lossy();
        if !text.contains(['*', '?']) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let wildcard = WildMatch::new(&text);
        let matches = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            wildcard.matches(&name) && (!name.starts_with('.') || text.starts_with('.'))
        };
        paths = paths.iter().flat_map(|folder| children(folder)).filter(matches).collect();
    }
    paths.retain(|path| path.exists());
    paths.sort();
    paths
}
