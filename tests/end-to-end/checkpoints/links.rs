//! Tests that links in a checkpoint work wherever the checkpoint is restored.

use std::os::unix::fs::symlink;

use super::*;

#[test]
fn absolute_links_work_on_another_machine() {
    require_ssh!();
    let world = World::new();
    // Behind a link, `$PWD` and the real path of the job's folder differ.
    let servers = ["one", "two"].map(|name| {
        fs::create_dir(world.out(&format!("disk-{name}"))).unwrap();
        symlink(format!("disk-{name}"), world.out(&format!("link-{name}"))).unwrap();
        world.add_machine(name, &format!("lost_after = 1\nworkdir = '@OUT@/link-{name}'"))
    });
    world.write("vocabulary", "words\n");
    world.write(world.out("base"), "shared\n");
    let script = r#"[ $# = 0 ] || { cd ckpt; cat latest/state v0/last.ckpt vocabulary base; exit; }
        echo $SCHEDHOST_MACHINE >@OUT@/first; step 20; mkdir ckpt/v0
        ln -s "$PWD/ckpt/checkpoint-20" ckpt/latest
        ln -s "$(pwd -P)/ckpt/checkpoint-20/model" ckpt/v0/last.ckpt
        ln -s "$(pwd -P)/vocabulary" @OUT@/base ckpt
        pause never"#;
    add_job(&world, "resume_args = '--resume'", script);
    world.ok(&["run", "--detach"]);
    world.await_file("at-never");
    world.ok(&["kill", "a"]);
    world.await_shown("a", "cancelled");
    assert_eq!(fs::read_to_string(host_copy(&world).join("latest/state")).unwrap(), "20\n");
    assert!(!host_copy(&world).join("base").is_symlink());

    let first = world.read("first");
    world.ok(&["stop"]);
    servers[usize::from(first == "two\n")].stop();
    fs::remove_dir_all(world.out(&format!("disk-{}", first.trim()))).unwrap();
    world.ok(&["resume", "a"]);
    assert_eq!(world.ok(&["logs"]), "20\n20\nwords\nshared\n");
}
