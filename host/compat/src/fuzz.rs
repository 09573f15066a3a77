//! Fuzzes each reader with mutations of a file that it accepts.

use std::{fmt::Display, fs, path::Path};

use schedhost_test_support::fuzz;

use crate::{availability, labml, tgs, trace};

/// Fuzzes `read`, which is given a folder in which the file `name` holds the input.
fn fuzz_file<T, E: Display>(name: &str, samples: &[&str], read: impl Fn(&Path) -> Result<T, E>) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join(".remote")).unwrap();
    fs::write(folder.path().join(".remote/configs.yaml"), "name: a").unwrap();
    fuzz::run(400, samples, |input| {
        fs::write(folder.path().join(name), input).unwrap();
        read(folder.path()).map_err(|error| error.to_string()).is_ok()
    });
}

#[test]
fn fuzz_traces() {
    let samples = [
        "job_id,submit_time,duration,num_gpus,priority,estimate\n\"a,b\",0,10.5,1,0,\nc,7,1,8,-2,3\n",
        "A title\r\n\r\ntimestamp;duration;gpus\r\n2017-10-09 04:20:51;1,5;4.0\r\n",
    ];
    fuzz_file("trace", &samples, |folder| trace::read(&folder.join("trace"), &[]));
}

#[test]
fn fuzz_tgs_traces() {
    let sample = "submit_time,model_name,batch_size,iterations,gpu_requests,priority,\
                  thread_percentage,image_name\n0,resnet50,32,100,1,high,,tf\n5.5,gcn,1,9,2,mps,50,\n";
    fuzz_file("trace", &[sample], |folder| tgs::read(&folder.join("trace")));
}

#[test]
fn fuzz_availability() {
    let sample = r#"{"metadata": {"gap_seconds": 600}, "data": [1, 0, 16.0]}"#;
    fuzz_file("trace", &[sample], |folder| availability::read(&folder.join("trace")));
}

#[test]
fn fuzz_labml_configs() {
    let sample = "name: sample\nexclude_file: .remote/x.txt\nbase: &a {username: \"me\", port: 22}\n\
                  servers:\n  1:\n    <<: [*a]\n    hostname: 192.0.2.1\n    password: 007\n";
    fuzz_file(".remote/configs.yaml", &[sample], labml::load);
}

#[test]
fn fuzz_labml_exclusions() {
    let sample = "# note\n+ keep/***\n- /data/\n*.py[co]\na/**/b\\ \n!\nlogs\r\n";
    fuzz_file(".remote/exclude.txt", &[sample], labml::load);
}
