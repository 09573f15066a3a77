//! Tests that a labml_remote project runs unchanged.

use crate::world::{World, assert_contains, require_ssh};

#[test]
fn a_labml_project_runs_with_its_servers_excludes_and_pipfile() {
    require_ssh!();
    let world = World::new();
    let servers = [("zeta", world.server(&[])), ("2", world.server(&[]))];
    let mut yaml = "name: sample\nservers:\n".to_owned();
    let mut known_hosts = String::new();
    for (name, server) in &servers {
        let user = server.user();
        let port = server.port();
        let key = server.key();
        yaml += &format!(
            "  {name}:\n    hostname: 127.0.0.1\n    port: {port}\n    username: {user}\n    private_key: {key:?}\n"
        );
        known_hosts += &format!("[127.0.0.1]:{port} {}\n", server.host_key());
    }
    world.write(world.home().join(".ssh/known_hosts"), &known_hosts);
    world.write(".remote/configs.yaml", &yaml);
    world.write(".remote/exclude.txt", "logs\n");
    world.write("logs/old", "");
    world.write(
        "src/helper.py",
        "import os; print(os.environ['NODE_RANK'], os.environ['SCHEDHOST_MACHINE'])",
    );

    world.run(&["init"]).exits(2).says(&["labml project"]);
    world.run(&["run"]).exits(2).says(&["schedhost run -- COMMAND"]);
    let line = "test ! -e logs -a ! -e .remote -a -z \"${CUDA_VISIBLE_DEVICES+set}\" && python3 -c 'import helper'";
    let run = world.sh(&["--nodes", "2", "--launcher", "torch-env"], line).exits(0);
    assert_contains(&run.stdout, &["[0] 0 zeta\n", "[1] 1 2\n"]);

    world.write("Pipfile", "[packages]\nsix = '==1.16.0'\n");
    assert_eq!(
        world.ok(&["run", "--on", "2", "--", "python", "-c", "import six; print(six.__version__)"]),
        "1.16.0\n"
    );
}
