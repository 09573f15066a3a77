//! Our own files on a machine: the supervisor, the peer check and the `schedhost` Python module.

use std::{io, path::Path, sync::LazyLock};

use include_dir::{Dir, include_dir};

use crate::{
    Error,
    error::Setback,
    quote::sh,
    session::{Lane, Session},
};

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
    for (path, bytes) in module.chain(scripts) {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(1_000_000_000);
        archive.append_data(&mut header, path, bytes)?;
    }
    archive.into_inner()
}

/// Puts this build's kit in the cache, beside any that running jobs use, and gives its folder.
pub(crate) async fn install(session: &Session, cache: &str) -> Result<String, Setback> {
    let archive = ARCHIVE.as_ref().map_err(Error::new)?;
    let kit = format!("{cache}/kit-{}", &blake3::hash(archive).to_hex()[..16]);
    let check = sh!("kit={}; if [ -e \"$kit/used\" ]; then touch \"$kit/used\"; echo ok; fi", kit);
    if session.run(Lane::Quick, &check).await?.is_empty() {
        // Unpacked aside and renamed, since another host may be doing the same.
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
