//! Tests killing and resuming Hugging Face's `Trainer`.

use super::*;
use crate::world::require_torch;

#[test]
fn a_trainer_that_is_killed_in_a_save_ends_with_the_weights_of_an_unbroken_run() {
    let world = World::new().with_programs(&require_torch!());
    world.write("train.py", include_str!("../scripts/killed_trainer.py"));
    world.configure(
        "[jobs.a]\ncommand = ['python', 'train.py']\ncheckpoint = 'ckpt'\ncheckpoint_every = '1h'\n\
         resume_args = ['--resume']\nretries = 1\nenv = { HF_HUB_OFFLINE = '1' }",
    );
    let run = world.run(&["run"]).exits(0);
    assert_contains(&run.stdout, &["resumed at step 10", "same weights: True"]);
    assert_eq!(world.job("a")["attempts"], 2);
}
