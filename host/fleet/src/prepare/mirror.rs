//! Updates a machine's copy of the project from whatever snapshot it holds to the one a job needs.

use std::{
    io::{BufWriter, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use tempfile::NamedTempFile;

use super::context::Context;
use crate::{Error, error::blocking, quote::sh, session::Lane};

/// A spare copy is kept of a project that is slow to copy, and yet takes little disk space.
const SPARE_FROM_ENTRIES: usize = 500;
const SPARE_UP_TO_BYTES: u64 = 1 << 30;

/// Starts making the next member's copy in the background. A failure is ignored.
pub(super) async fn start_spare_copy(context: Context<'_>) {
    let Context { member, snapshot, .. } = context;
    if snapshot.entry_count() >= SPARE_FROM_ENTRIES && snapshot.bytes() <= SPARE_UP_TO_BYTES {
        let machine = member.machine().clone();
        let mirror = context.mirror.to_owned();
        let script = sh!("make_spare_copy {} {}", mirror, snapshot.id());
        let session = machine.link().connection().await.session;
        tokio::spawn(async move {
            let _lock = machine.locks().shared(&mirror).await;
            session.run(Lane::Slow, &script).await.ok();
        });
    }
}

/// Returns whether [`sync`] would keep the other files in `folder`, rather than start afresh.
pub(super) async fn can_update(context: Context<'_>, folder: &str) -> Result<bool, Error> {
    let held = held_snapshot(context, folder).await?;
    let blob_store = context.request.blob_store.clone();
    Ok(held == context.snapshot.id()
        || blocking(move || Ok(blob_store.load(&held).is_ok())).await?)
}

/// Updates `template/project` in `folder`, which is a mirror or a build.
pub(super) async fn sync(context: Context<'_>, folder: &str) -> Result<(), Error> {
    let link = context.member.link();
    let wanted = context.snapshot.id();
    let check = sh!("has_snapshot {} {} || {{ mkdir -p {}; echo stale; }}", folder, wanted, folder);
    if context.run(Lane::Quick, &check).await?.is_empty() {
        return Ok(());
    }
    let held = held_snapshot(context, folder).await?;
    if folder == context.mirror {
        context.announce("copying the project");
    }

    let blob_store = context.request.blob_store.clone();
    let snapshot = context.snapshot.clone();
    let scratch = context.request.logs.to_owned();
    let (afresh, delta, archive) = blocking(move || {
        let held = blob_store.load(&held).ok();
        let delta = snapshot.delta(held.as_ref());
        let archive = NamedTempFile::new_in(&scratch).map_err(Error::at(&scratch))?;
        let mut writer = BufWriter::new(archive.as_file());
        blob_store.write_tar(&delta, &mut writer)?;
        writer.flush().map_err(Error::at(&scratch))?;
        drop(writer);
        Ok((held.is_none(), delta, archive))
    })
    .await?;

    link.upload(archive.path(), &format!("{folder}/changes.tar")).await?;
    let mut steps = String::from(if afresh { "remove template\n" } else { "" });
    steps += "mkdir -p template/project template/0/exchange; cd template/project\n";
    let lists = [
        ("remove", &delta.remove, "rm -rf --"),
        ("prune", &delta.prune, "rmdir -- 2>/dev/null || :"),
    ];
    for (name, paths, command) in lists.into_iter().filter(|(_, paths, _)| !paths.is_empty()) {
        let list = nul_separated(paths);
        link.feed_bytes(&sh!("save {}/{} {}", folder, name, list.len()), &list).await?;
        steps += &format!("<../../{name} xargs -0 {command}\n");
    }
    // While it has no id, the folder counts as holding nothing.
    let apply = format!(
        "{}\nrm -f id\n{steps}tar -xof ../../changes.tar; cd ../..\n{}; rm -f changes.tar* remove prune",
        sh!(r#"cd {}; hold_lock "$PWD/busy"; ! has_snapshot . {} || exit 0"#, folder, wanted),
        sh!("replace_file id {}", wanted),
    );
    context.run(Lane::Slow, &apply).await.map(drop)
}

async fn held_snapshot(context: Context<'_>, folder: &str) -> Result<String, Error> {
    let script = sh!(r#"cd {}; hold_lock "$PWD/busy"; touch used; [ ! -e id ] || cat id"#, folder);
    context.run(Lane::Slow, &script).await
}

pub(super) fn nul_separated(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<u8> {
    let mut list = Vec::new();
    for path in paths {
        list.extend(path.as_ref().as_os_str().as_bytes());
        list.push(0);
    }
    list
}
