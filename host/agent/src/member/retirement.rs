//! Moves the folders of ended members aside, and removes all but the newest.

use std::{cmp::Reverse, fs, path::Path};

use schedhost_protocol::{checkpoint::OFFLINE_SNAPSHOTS, member::Retire, process::marker};

use crate::{
    environment::job::description_path,
    failure::{Context, Result},
    files::{
        basic::{self, children, create_folder, read_text, remove},
        pattern,
    },
};

pub fn retire(Retire { root, members, keep }: Retire) -> Result {
    let ended = root.join("ended");
    let mut retired = Vec::new();
    for (name, member) in &members {
        let folder = root.join("members").join(name);
        let owner = read_text(&folder.join("owner"));
        let owner = if owner.is_empty() { name } else { owner.trim_end() };
        if owner != member || !folder.is_dir() {
            continue;
        }
        if retired.is_empty() {
            create_folder(&ended)?;
        }
        // The description goes first, because a later member may take the folder's name at once.
        remove(&description_path(&folder))?;
        fs::rename(&folder, ended.join(member)).cannot("move", &folder)?;
        retired.push(ended.join(member));
    }

    let mut all = children(&ended);
    all.sort_by_cached_key(|folder| Reverse((basic::modified(folder), folder.clone())));
    let old = all.iter().skip(keep as usize).filter(|folder| !is_kept(folder));
    let removals: Vec<_> = old.map(|folder| remove(folder)).collect();
    retired.iter().filter(|folder| folder.exists()).try_for_each(|folder| shrink(folder))?;
    removals.into_iter().collect()
}

/// Removes what takes much room, and is of no use to somebody who looks into the folder.
fn shrink(folder: &Path) -> Result {
    remove(&folder.join("env"))?;
    if !is_kept(folder) {
        remove(&folder.join(OFFLINE_SNAPSHOTS))?;
        remove(&folder.join("data"))?;
    }
    let weights = pattern::expand(folder, "*/exchange/*.safetensors");
    weights.iter().try_for_each(|file| remove(file))
}

fn is_kept(folder: &Path) -> bool {
    folder.join(marker::KEEP).exists()
}
