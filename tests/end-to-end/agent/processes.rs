//! Finds the agents and supervisors among a world's processes.

use std::fs;

use rustix::process::Pid;

use crate::world::World;

pub fn agents(world: &World) -> Vec<Pid> {
    in_mode(world, "serve")
}

pub fn supervisors(world: &World) -> Vec<Pid> {
    in_mode(world, "supervise")
}

fn in_mode(world: &World, mode: &str) -> Vec<Pid> {
    let ending = format!("\0--agent\0{mode}\0");
    let is_in_mode = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.ends_with(ending.as_bytes()))
    };
    world.processes().into_iter().filter(is_in_mode).collect()
}
