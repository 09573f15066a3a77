//! Tests checkpoint sync between several members on the local machine, with a real agent and real files.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::Path,
    sync::Arc,
};

use itertools::Itertools;
use schedhost_core::{JobId, MemberId, Timestamp};
use tempfile::TempDir;

use super::{listing::Listing, *};
use crate::{Access, Machine, MachineSpec};

/// Creates `N` members, each in its own slot, whose checkpoint is at `path`.
async fn members<const N: usize>(folder: &TempDir, path: &str) -> [CheckpointSync; N] {
    let workdir = folder.path().join("work dir").display().to_string();
    let spec = MachineSpec { workdir, ..MachineSpec::new(Access::Local) };
    let machine = Arc::new(Machine::new("here", "test", spec, drop));
    let maintained = machine.clone();
    tokio::spawn(async move { maintained.maintain().await });
    let open =
        |index| Workspace::open(machine.clone(), MemberId { job: JobId(1), index }, Timestamp(0));
    let workspaces = futures::future::join_all((0..N).map(open)).await;
    std::array::from_fn(|member| {
        fs::create_dir_all(workspaces[member].project_folder()).unwrap();
        let workspace = &workspaces[member];
        let slot = Slot {
            store: CheckpointStore(folder.path().join("checkpoints")),
            number: member as u32,
            member_index: member,
            relative_path: path.into(),
            is_in_gang: false,
            rejected: BTreeSet::new(),
        };
        let program =
            Program { member: workspace.folder().clone(), process_count: 0, is_delegated: false };
        CheckpointSync::from_parts(
            workspace,
            slot,
            program,
            Timing { every: Duration::ZERO },
            Vec::new(),
        )
    })
}

impl CheckpointSync {
    fn write(&self, name: impl AsRef<Path>, text: &str) {
        let path = listing::within(&self.remote.path(), name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn names(&self) -> String {
        Listing::of(&self.remote.path())
            .unwrap()
            .contents()
            .map(|(path, _)| path.display())
            .join(" ")
    }

    async fn saves(&mut self) -> bool {
        matches!(self.fetch().await.unwrap(), Fetched::Saved { .. })
    }
}

#[tokio::test]
async fn odd_names_and_links_make_the_round_trip_and_no_link_on_the_host_leads_outside() {
    let folder = TempDir::new().unwrap();
    let [mut first, second] = members(&folder, "runs/-it's").await;
    let names = [&b"-rf"[..], b"a\\n b", b"new\nline/$(x)", b"\xff\xfe'"].map(OsStr::from_bytes);
    for name in names {
        first.write(name, "x");
    }
    symlink("-rf", first.remote.path().join("latest")).unwrap();
    symlink("../../..", first.remote.path().join("out")).unwrap();
    assert!(first.saves().await);
    assert!(!first.slot.store.0.join("0/-it's/out").is_symlink());

    second.write("stale", "x");
    assert!(second.restore().await.unwrap().has_save);
    assert_eq!(second.names(), first.names());
    assert_eq!(fs::read_link(second.remote.path().join("latest")).unwrap(), Path::new("-rf"));
}

#[tokio::test]
async fn a_borrowed_copy_becomes_a_slots_own_only_by_being_changed() {
    let folder = TempDir::new().unwrap();
    let [mut first, mut second] = members(&folder, "model.pt").await;
    first.write("", "from the snapshot");
    assert!(!first.restore().await.unwrap().has_save && !first.saves().await);
    first.write("", "one");
    assert!(first.saves().await && !first.saves().await);

    assert!(second.restore().await.unwrap().has_save && !second.saves().await);
    first.write("", "three");
    assert!(first.saves().await && second.restore().await.unwrap().has_save);
    assert_eq!(fs::read_to_string(second.remote.path()).unwrap(), "three");

    second.write("", "its own");
    assert!(second.saves().await && second.restore().await.unwrap().has_save);
    assert_eq!(fs::read_to_string(second.remote.path()).unwrap(), "its own");
}

#[tokio::test]
async fn a_follower_never_sees_an_index_before_what_it_names_and_keeps_its_own_files() {
    let folder = TempDir::new().unwrap();
    let [mut chief, follower] = members(&folder, "ckpt").await;
    assert!(!follower.start_mirror().await.unwrap().has_save);
    follower.write("eval/events", "x");

    let follower_path = follower.remote.path();
    let data = "x".repeat(100_000);
    let reader = std::thread::spawn(move || {
        loop {
            let Ok(step) = fs::read_to_string(follower_path.join("checkpoint")) else { continue };
            for name in [format!("m-{step}.data"), format!("m-{step}.index"), format!("s{step}/b")]
            {
                let size = fs::metadata(follower_path.join(&name)).map(|found| found.len());
                // The files of a step that is no longer current may have been deleted.
                let is_current =
                    fs::read_to_string(follower_path.join("checkpoint")).unwrap() == step;
                assert!(!is_current || size.is_ok_and(|size| size == 100_000), "{name}");
            }
            if step == "5" {
                return;
            }
        }
    });
    for step in 1..=5 {
        fs::remove_dir_all(chief.remote.path()).ok();
        chief.write("checkpoint", &step.to_string());
        for name in [format!("m-{step}.data"), format!("m-{step}.index"), format!("s{step}/b")] {
            chief.write(name, &data);
        }
        assert!(chief.saves().await);
        follower.mirror().await.unwrap();
    }
    reader.join().unwrap();
    assert_eq!(follower.names(), "checkpoint eval/events m-5.data m-5.index s5/b");
}
