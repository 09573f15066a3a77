//! Fuzzes the unpacking of archives and the parsing of ignore files.

use std::{fs, path::Path};

use schedhost_snapshot::{IgnoreRules, merge, survey};
use schedhost_test_support::fuzz;
use tar::{EntryType, Header};

use crate::{Fixture, assert_tree, unpacking::unpack, write};

/// Builds an archive from lines of `KIND NAME TEXT`, so that the checksums are right even after a
/// mutation. The text is a link's target, or else the contents.
fn archive(lines: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for line in lines.split(|&byte| byte == b'\n').take(50) {
        let mut words = line.splitn(3, |&byte| byte == b' ');
        let kind = words.next().unwrap_or_default();
        let name = words.next().unwrap_or_default();
        let text = words.next().unwrap_or_default();
        let mut header = Header::new_gnu();
        let kind = EntryType::new(kind.first().copied().unwrap_or(0));
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let (target, contents) = if is_link { (text, &[][..]) } else { (&[][..], text) };
        let fields = header.as_old_mut();
        for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
            for (byte, new) in field.iter_mut().zip(text) {
                *byte = *new;
            }
        }
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        builder.append(&header, contents).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Asserts that no link below `folder` leads out of `top`.
fn assert_confined(folder: &Path, top: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        assert!(path.canonicalize().ok().is_none_or(|real| real.starts_with(top)), "{path:?}");
        if entry.file_type().unwrap().is_dir() {
            assert_confined(&path, top);
        }
    }
}

/// Unpacks and merges the archive twice, as for two members. Returns whether it was accepted.
fn unpack_and_merge(tar: &[u8]) -> bool {
    let top = tempfile::tempdir().unwrap();
    let top = top.path().canonicalize().unwrap();
    let incoming = top.join("incoming");
    let outputs = top.join("outputs");
    write(&top.join("x"), "intact");
    let mut is_accepted = true;
    for _ in 0..2 {
        let warnings = unpack(tar, &incoming).map_err(|error| error.to_string());
        is_accepted &= warnings.is_ok();
        for message in &warnings.unwrap_or_else(|error| vec![error]) {
            fuzz::assert_sanitized(message, 1 << 16);
        }
        assert_confined(&incoming, &incoming);
        merge(&incoming, &outputs, &outputs.join("worker-1")).unwrap();
        assert_confined(&outputs, &outputs);
    }
    fs::remove_dir_all(outputs).unwrap();
    assert_tree(&top, &[("x", "intact")]);
    is_accepted
}

#[test]
fn fuzz_archive_entries() {
    let sample = "5 a/b\n0 a/b/f one\n2 a/up ..\n2 a/b/l ../up/x\n1 h a/b/f\n0 a/up/x two\n\
                  2 worker-1 a\nL l a/long\n0 short three";
    fuzz::run(200, &[sample], |lines| unpack_and_merge(&archive(lines)));
}

#[test]
fn fuzz_archive_bytes() {
    let sample = archive(b"5 a\nL l a/long\n0 short one\n2 a/l long");
    fuzz::run(200, &[sample], |bytes| {
        // The checksums are recomputed, because otherwise no mutation would get past a header.
        let mut bytes = bytes.to_vec();
        bytes.resize(bytes.len().next_multiple_of(512) + 1024, 0);
        for block in bytes.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        unpack_and_merge(&bytes)
    });
}

#[test]
fn fuzz_ignore_rules() {
    let fixture = Fixture::new();
    for file in ["a.py", "data/x", "src/data/é {1}.pyc", ".git/HEAD"] {
        fixture.write(file, "");
    }
    let sample = "# note\n/data/\n*.py[co]\n!src/**/é*\n\\#x\\ \n{1}\n***/x\r\n";
    fuzz::run(300, &[sample], |rules| {
        fs::write(fixture.project.join(".gitignore"), rules).unwrap();
        survey(&fixture.project, &IgnoreRules::default(), &[])
            .map_err(|error| error.to_string())
            .is_ok()
    });
}
