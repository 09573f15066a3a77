//! Tests that input over a limit in docs/reference/limits.md is refused before it is fully read or
//! expanded.

mod disks;
mod hostile;

use std::{fs::File, io::Write};

use itertools::Itertools;

use crate::world::World;

#[test]
fn a_file_of_a_terabyte_is_refused_unread() {
    let header = [&(1_u64 << 39).to_le_bytes()[..], b"{"].concat();
    let cases: [(&str, &[u8], &[&str], &str); 6] = [
        ("schedhost.toml", b"", &["run"], "limit of 4 MiB"),
        (".remote/configs.yaml", b"", &["run", "--", "true"], "limit of 256 KiB"),
        (".gitignore", b"", &["run", "--", "true"], "over 4.0 MiB"),
        ("big.csv", b"", &["simulate", "big.csv", "--gpus=8", "--plugin=fifo"], "limit of 256 MiB"),
        ("big.wasm", b"\0asm", &["plugin", "inspect", "big.wasm"], "limit of 128 MiB"),
        ("big", &header, &["average", "big", "big", "--output", "x"], "limit of 32 MiB"),
    ];
    for (name, first_bytes, command, refusal) in cases {
        let world = World::new();
        world.write(name, "");
        let mut file = File::create(world.project().join(name)).unwrap();
        file.write_all(first_bytes).and_then(|()| file.set_len(1 << 40)).unwrap();
        world.run(command).exits(2).says(&[name, refusal]);
    }
}

#[test]
fn a_small_config_cannot_grow_into_more_than_a_run_can_hold() {
    let job = |name, keys: &str| format!("[jobs.j{name}]\ncommand = 'true'\n{keys}\n");
    let hundred = format!("[{}]", (0..100).join(","));
    let sweep = format!("matrix = {{ a = {hundred}, b = {hundred} }}");
    let keys = |count, values: &str| {
        format!("matrix = {{ {} }}", (0..count).map(|key| format!("k{key} = {values}")).join(","))
    };
    let squared =
        format!("env = {{ A = '{}' }}\nmatrix = {{ a = ['{0}'] }}", "{a}".repeat(300_000));
    for (config, refusal) in [
        (job(0, &keys(60, &hundred)), "the limit is 10000"),
        (job(0, &keys(101, "[1]")), "at most 100 keys"),
        (
            job(0, &format!("{sweep}\nenv = {{ A = '{}' }}", "x".repeat(30_000))),
            "limit is 256.0 MiB",
        ),
        (job(0, &squared), "limit is 256.0 MiB"),
        ((0..10_001).map(|name| job(name, "")).join(""), "more than 10000 jobs"),
    ] {
        let world = World::new();
        world.configure(&config);
        world.run(&["run"]).exits(2).says(&["schedhost.toml", refusal]);
    }
}

#[test]
fn a_small_file_cannot_grow_as_it_is_parsed() {
    let world = World::new();
    world.write("wide.csv", &",".repeat(2 << 20));
    world
        .run(&["simulate", "wide.csv", "--gpus=8", "--plugin=fifo"])
        .exits(2)
        .says(&["line 1", "over 1 MiB"]);
    world.write("long.csv", &"\n".repeat(5_000_001));
    world
        .run(&["simulate", "long.csv", "--gpus=8", "--plugin=fifo"])
        .exits(2)
        .says(&["at most 5000000 lines"]);

    let tensor = |name: &str, shape: &str| {
        format!(r#"{{"{name}":{{"dtype":"F32","shape":[{shape}0],"data_offsets":[0,0]}}}}"#)
    };
    for (header, refusal) in [
        (tensor("w", &"0,".repeat(3_000_000)), "over 2500000 items"),
        (tensor("w", &"0,".repeat(64)), "over 64 dimensions"),
        (tensor(&"w".repeat(1025), ""), "over 1024 bytes"),
    ] {
        let mut file = File::create(world.project().join("odd")).unwrap();
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        world.run(&["average", "odd", "odd", "--output", "x"]).exits(2).says(&[refusal]);
    }
}
