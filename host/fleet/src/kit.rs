//! Installs the kit, which is the files that jobs use: the `schedhost` Python module, and the
//! stand-ins for `python` and `pip`.

use std::{borrow::Cow, path::Path, sync::LazyLock};

use include_dir::{Dir, include_dir};
use schedhost_protocol::files::{Apply, FileOperation};

use crate::{
    Error,
    bootstrap::{EMBEDDED, embedded_version},
    error::TryError,
    facts::Facts,
    link::Link,
    session::Session,
    upload::{Contents, Upload, UploadEntry},
};

static PYTHON_MODULE: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../sdk/python/schedhost");
static HASH: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = blake3::Hasher::new();
    for UploadEntry { path, contents } in entries() {
        hasher.update(path.as_os_str().as_encoded_bytes());
        if let Contents::Embedded { bytes, .. } = contents {
            hasher.update(blake3::hash(&bytes).as_bytes());
        }
    }
    hasher.finalize().to_hex()[..16].to_owned()
});

/// Puts this build's kit in the cache, beside any that running jobs use, and returns its folder.
pub(crate) async fn install(session: &Session, cache: &str) -> Result<String, TryError> {
    let kit = format!("{cache}/kit-{}", *HASH);
    let is_installed = vec![format!("{kit}/used").into()];
    let check = Apply { unless: is_installed.clone(), ..Apply::default() };
    if !session.call(check).await? {
        return Ok(kit);
    }
    // The kit is written elsewhere and renamed, since another host may be doing the same. Its file
    // `used` comes first, so that an abandoned draft is removed in time.
    let draft = format!("{cache}/draft-{:016x}", fastrand::u64(..));
    let upload = Upload {
        folder: draft.clone(),
        journal: format!("{draft}/upload"),
        entries: entries(),
        before: vec![FileOperation::Touch(format!("{draft}/used").into())],
        ..Upload::default()
    };
    upload.send_once(session).await?;
    let rename = FileOperation::Rename { from: (&draft).into(), to: (&kit).into() };
    let lock = Some(format!("{cache}/kit-lock").into());
    session.call(Apply { lock, unless: is_installed, operations: vec![rename] }).await?;
    session.call(Apply::all([FileOperation::Remove(draft.into())])).await?;
    Ok(kit)
}

/// Uploads the agents for all processors, since an external scheduler's nodes may differ from the
/// submit host. Returns the path to which `-PROCESSOR` is added to name one.
pub(crate) async fn install_node_agents(link: &Link, facts: &Facts) -> Result<String, Error> {
    let prefix = format!("{}/agent-{}", facts.kit, embedded_version());
    for (processors, binary) in EMBEDDED {
        let path = format!("{prefix}-{}", processors[0]);
        if link.exists(path.clone()).await? {
            continue;
        }
        let draft = format!("draft-{:016x}", fastrand::u64(..));
        let from = format!("{}/{draft}", facts.kit);
        let contents = Contents::Embedded { bytes: binary.into(), is_executable: true };
        let upload = Upload {
            folder: facts.kit.clone(),
            journal: format!("{from}.upload"),
            entries: vec![UploadEntry::new(draft, contents)],
            after: vec![
                FileOperation::Remove(format!("{from}.upload").into()),
                FileOperation::Rename { from: from.into(), to: path.into() },
            ],
            ..Upload::default()
        };
        upload.send(link).await?;
    }
    Ok(prefix)
}

fn entries() -> Vec<UploadEntry> {
    let file = |path, bytes, is_executable| UploadEntry {
        path,
        contents: Contents::Embedded { bytes, is_executable },
    };
    let module = PYTHON_MODULE.files().map(|source| {
        file(Path::new("python/schedhost").join(source.path()), source.contents().into(), false)
    });
    // A link would not do, because the program must be looked up on the job's own PATH.
    let aliases = ["python", "pip"].map(|name| {
        let script = format!("#!/bin/sh\nexec {name}3 \"$@\"\n");
        file(format!("aliases/{name}/{name}").into(), Cow::Owned(script.into_bytes()), true)
    });
    module.chain(aliases).collect()
}
