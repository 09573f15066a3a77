//! Installs the kit, which is our own files on a machine: the supervisor, the peer check, the
//! `schedhost` Python module, and the aliases for `python3` and `pip3`.

use std::{io, path::Path, sync::LazyLock};

use include_dir::{Dir, include_dir};

use crate::{
    Error,
    error::TryError,
    quote::sh,
    session::{Lane, Session},
};

/// Each of these has a folder in the kit, with a script that runs the program whose name ends in 3.
pub(crate) const ALIASES: [&str; 2] = ["python", "pip"];

static PYTHON_MODULE: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../sdk/python/schedhost");
static ARCHIVE: LazyLock<io::Result<Vec<u8>>> = LazyLock::new(archive);

fn archive() -> io::Result<Vec<u8>> {
    let scripts: [(_, &[u8]); 3] = [
        ("share_bytecode.py", include_bytes!("../share_bytecode.py")),
        ("supervise.sh", include_bytes!("../sh/supervise.sh")),
        ("peers.py", include_bytes!("../peers.py")),
    ];
    let scripts = scripts.map(|(name, bytes)| (name.into(), bytes));
    let module =
        PYTHON_MODULE.files().map(|f| (Path::new("python/schedhost").join(f.path()), f.contents()));
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |path: &Path, bytes: &[u8], mode| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(mode);
        header.set_mtime(1_000_000_000);
        archive.append_data(&mut header, path, bytes)
    };
    for (path, bytes) in module.chain(scripts) {
        add(&path, bytes, 0o644)?;
    }
    for name in ALIASES {
        let script = format!("#!/bin/sh\nexec {name}3 \"$@\"\n");
        add(format!("aliases/{name}/{name}").as_ref(), script.as_bytes(), 0o755)?;
    }
    archive.into_inner()
}

/// Puts this build's kit in the cache, beside any that running jobs use, and returns its folder.
pub(crate) async fn install(session: &Session, cache: &str) -> Result<String, TryError> {
    let archive = ARCHIVE.as_ref().map_err(Error::on_host)?;
    let kit = format!("{cache}/kit-{}", &blake3::hash(archive).to_hex()[..16]);
    let check = sh!("kit={}; if [ -e \"$kit/used\" ]; then touch \"$kit/used\"; echo ok; fi", kit);
    if session.run(Lane::Quick, &check).await?.is_empty() {
        // The kit is unpacked elsewhere and renamed, since another host may be doing the same.
        let unpack = sh!(
            r#"kit={}; new=$kit.$$/${{kit##*/}}; mkdir -p "$new"; save "$kit.$$/tar" {}
            tar -xof "$kit.$$/tar" -C "$new"; touch "$new/used"
            mv "$new" "${{kit%/*}}" 2>/dev/null || [ -e "$kit/used" ]; remove "$kit.$$""#,
            kit,
            archive.len()
        );
        session.feed(&unpack, archive.as_slice(), archive.len() as u64).await?;
    }
    Ok(kit)
}
