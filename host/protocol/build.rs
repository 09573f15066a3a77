//! Derives the protocol's fingerprint from its sources, so that no change can go unnumbered.

use std::{error::Error, fs};

use walkdir::WalkDir;

fn main() -> Result<(), Box<dyn Error>> {
    let mut hasher = crc32fast::Hasher::new();
    for entry in WalkDir::new("src").sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            // Git may have changed the line endings, so they do not count.
            fs::read_to_string(path)?.lines().for_each(|line| hasher.update(line.as_bytes()));
        }
    }
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=PROTOCOL_FINGERPRINT={:08x}", hasher.finalize());
    Ok(())
}
