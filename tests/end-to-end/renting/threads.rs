//! Tests the size of thread pools on a rented machine, which sees more cores than were paid for.

use std::fs;

use serde_json::json;

use super::{PRICE, TOTAL};

#[test]
fn thread_pools_get_the_members_share_of_the_offer_unless_the_job_says_otherwise() {
    let rig = rig!(Vast);
    let offer = json!({ "id": 1, "dph_base": PRICE, "num_gpus": 4, "cpu_cores_effective": 42.7 });
    rig.cloud.set(json!({ "offers": [offer] }));
    rig.add_cloud("", Some(TOTAL));
    let threads = |flags: &[&str]| {
        let flags = [&["--cloud", "sky"], flags].concat();
        rig.sh(&flags, "echo $OMP_NUM_THREADS ${RAYON_NUM_THREADS-unset} >>@OUT@/seen").exits(0);
        let seen = rig.read("seen");
        fs::remove_file(rig.out("seen")).unwrap();
        seen
    };
    assert_eq!(threads(&["--gpus", "2"]), "21 21\n");
    assert_eq!(threads(&["--gpus", "4", "--cpus", "3"]), "3 3\n");
    assert_eq!(threads(&["--gpus", "4", "--env", "OMP_NUM_THREADS=5"]), "5 unset\n");
    let ranks = threads(&["--launcher", "torch-env", "--set", "nproc_per_node=3"]);
    assert_eq!(ranks, "14 14\n".repeat(3));
    rig.assert_cleaned_up(TOTAL);
}
