//! Follows the tutorial and each guide, with the machines, clouds and tools that it assumes.

use std::{fs, os::unix::fs::symlink};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{page::Page, walkthrough::follow};
use crate::{
    authoring::require_wasm,
    gpus,
    renting::{Provider, Rig, TOTAL},
    world::{World, checkout, require_numpy, require_ssh, require_torch},
};

/// Defines a test for each page, which calls a function with the page's path.
macro_rules! pages {
    ($($test:ident: $follow:ident($page:literal),)*) => {
        const FOLLOWED: &[&str] = &[$(concat!("docs/", $page, ".md")),*];
        $(
            #[test]
            fn $test() {
                $follow(concat!("docs/", $page, ".md"));
            }
        )*
    };
}

pages! {
    tutorial: with_nothing("getting-started/tutorial"),
    your_machines: with_two_machines("guides/your-machines"),
    sweeps: with_python_packages("guides/sweeps"),
    train_across_machines: with_two_machines("guides/train-across-machines"),
    rent_safely: with_fake_vast("guides/rent-safely"),
    write_a_placement_policy: with_rust("guides/write-a-placement-policy"),
    write_an_acquisition_policy: with_rust("guides/write-an-acquisition-policy"),
    write_a_launcher: with_rust("guides/write-a-launcher"),
    write_a_cloud_adapter: with_rust("guides/write-a-cloud-adapter"),
    from_skypilot: with_python_packages("guides/from-skypilot"),
    from_sbatch: with_python_packages("guides/from-sbatch"),
    simulator: with_traces("reference/simulator"),
    acquisition_policies: with_traces("reference/acquisition-policies"),
}

#[test]
fn every_page_that_shows_a_session_is_followed() {
    let pages = Page::all();
    let with_sessions = pages.iter().filter(|page| page.blocks_in("console").next().is_some());
    assert_eq!(
        with_sessions.map(|page| page.path.to_str().unwrap()).sorted().collect_vec(),
        FOLLOWED.iter().copied().sorted().collect_vec()
    );
}

fn with_nothing(page: &str) {
    follow(&World::new(), page);
}

fn with_python_packages(page: &str) {
    follow(&World::new().with_programs(&require_numpy!()), page);
}

fn with_traces(page: &str) {
    let world = World::new();
    fs::create_dir(world.project().join("examples")).unwrap();
    symlink(checkout().join("examples/traces"), world.project().join("examples/traces")).unwrap();
    follow(&world, page);
}

fn with_rust(page: &str) {
    follow(&World::new().with_programs(&require_numpy!()).with_programs(&require_wasm!()), page);
}

fn with_two_machines(page: &str) {
    require_ssh!();
    let world = gpus::with_gpus().with_programs(&require_torch!());
    let servers = ["lab1", "lab2"].map(|alias| (alias, world.server(&[])));
    let config = servers.iter().map(|(alias, server)| server.host_block(alias)).join("");
    world.write(world.home().join(".ssh/config"), &config);
    follow(&world, page);
}

fn with_fake_vast(page: &str) {
    // The config is what sends requests to the fake and not to the real cloud.
    let replaces_config =
        Page::read(page).blocks_in("toml").any(|block| block.attribute.starts_with("file="));
    assert!(!replaces_config, "this page may only append to schedhost.toml");

    let Some(rig) = Rig::within(gpus::with_gpus(), Provider::Vast) else { return };
    let offer = |id: u32| json!({ "id": 4100 + id, "dph_base": 0.3 + f64::from(id) * 0.03 });
    rig.cloud.set(json!({ "offers": (1..=4).map(offer).collect::<Value>() }));
    rig.add_cloud_as("vast", "", None);
    follow(&rig, page);
    rig.assert_cleaned_up(TOTAL);
}
