//! Tests the reading of TGS's traces and the writing of its results.

use std::{fs, path::Path, time::Duration};

use schedhost_compat::tgs::{self, Class, Recorder, ResultsFile, Task};
use schedhost_test_support::suite;
use tempfile::NamedTempFile;

const HEADER: &str = "submit_time,model_name,batch_size,iterations,gpu_requests,priority";

fn read(text: &str) -> Result<Vec<Task>, String> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    tgs::read(file.path()).map_err(|error| error.to_string())
}

fn tasks(rows: &str) -> Vec<Task> {
    read(&format!("{HEADER}\n{rows}")).unwrap()
}

#[test]
fn the_published_traces_are_read() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/tgs");
    if !folder.is_dir() {
        return suite::skip("TGS's own traces", "../shared/data/tgs");
    }
    let summary = |name: &str| {
        let tasks = tgs::read(&folder.join(format!("test_{name}.csv"))).unwrap();
        tasks.iter().map(|task| (task.id, task.class, task.thread_percentage)).collect::<Vec<_>>()
    };
    assert_eq!(summary("ex"), [(1, Class::Ex, None), (2, Class::Ex, None)]);
    assert_eq!(summary("tgs"), [(2, Class::High, None), (1, Class::Low, None)]);
    assert_eq!(summary("mig"), [(2, Class::MigLow, None), (1, Class::MigHigh, None)]);
    assert_eq!(summary("mps"), [(1, Class::Mps, Some(30.0)), (2, Class::Mps, Some(70.0))]);
}

#[test]
fn jobs_are_numbered_by_row_and_ordered_by_time_with_high_first() {
    let tasks = tasks("9,a,1,1,1,high\n2.5,b,1,1,1,low\n2.5,c,1,1,1,Ex\n2.5,d,1,1,1,high");
    assert_eq!(tasks.iter().map(|task| task.id).collect::<Vec<_>>(), [4, 2, 3, 1]);
}

#[test]
fn a_file_from_a_spreadsheet_gives_the_same_jobs() {
    let saved = "\u{feff}My trace;;;;;\r\n\r\n\
        Priority;Submit Time;Model Name;Batch Size;Iterations;GPU Requests\r\n\
        CO-EX; 2,5; gcn; 4,0; 100; 2\r\n;;;;;\r\n";
    let clean = Task { line: 4, ..tasks("2.5,gcn,4,100,2,Co-ex").remove(0) };
    assert_eq!(read(saved).unwrap(), [clean]);
}

#[test]
fn grouped_digits_and_per_cent_signs_are_read() {
    let text = format!("{HEADER},thread_percentage\n0,gcn,4,\"15,000\",1,mps,50%");
    let task = read(&text).unwrap().remove(0);
    assert_eq!((task.iterations, task.thread_percentage), (15_000, Some(50.0)));
}

#[test]
fn the_error_for_a_bad_cell_has_its_line() {
    for (row, expected) in [
        ("0,gcn,4,100,1,urgent,", "priority is `urgent`, which is not one of high, low, Ex"),
        ("0,,4,100,1,low,", "model_name is empty"),
        ("0,gcn,4,0,1,low,", "iterations is `0`, which is less than 1"),
        ("0,gcn,4,10.000,1,low,", "iterations is `10.000`, which could have a thousands"),
        ("-1,gcn,4,100,1,low,", "submit_time is `-1`, which is negative"),
        ("0,gcn,4,100,1,mps,130", "thread_percentage is `130`"),
        ("0,gcn,4,100,1,mps,0.5", "thread_percentage is `0.5`, which could be a share"),
        ("43007.33,gcn,4,100,1,low,", "submit_time is `43007.33`, which looks like a spreadsheet"),
    ] {
        let error = read(&format!("{HEADER},thread_percentage\n{row}")).unwrap_err();
        assert!(error.contains(&format!("line 2: {expected}")), "{error}");
    }
    let too_long = format!("{HEADER}\n{}", "0,gcn,4,100,1,low\n".repeat(tgs::MAX_JOBS + 1));
    assert!(read(&too_long).unwrap_err().contains("at most 20000 jobs"));
}

#[test]
fn a_row_is_the_mean_of_four_reports_before_the_latest() {
    let tasks = tasks("0,a,4,100,1,low\n0,=1+1,8,50,1,Ex");
    let mut recorder = Recorder::default();
    for report in [900.0, 1.0, 2.0, 3.0, 4.0, 900.0] {
        recorder.report(&tasks[0], report);
    }
    recorder.report(&tasks[1], 7.0);
    let path = NamedTempFile::new().unwrap();
    let mut file = ResultsFile::create(path.path()).unwrap();
    for row in &recorder.record(Duration::from_millis(1500)) {
        file.append(row).unwrap();
    }
    assert_eq!(
        fs::read_to_string(&path).unwrap(),
        "record_time,job_id,model_name,iterations,batch_size,priority,throughput\n\
         1.5,1,a,100,4,low,2.5\n1.5,2,'=1+1,50,8,Ex,7.0\n"
    );
    assert_eq!(recorder.record(Duration::from_secs(2)), [], "and none is used twice");
}
