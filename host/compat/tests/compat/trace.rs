//! Tests the reading of traces, both as they are published and as people save them.

use std::{fs, time::Duration};

use schedhost_compat::{
    table::MAX_BYTES,
    trace::{self, Entry},
};

const HEADER: &str = "job_id,submission_time,duration,num_gpu\n";

fn read(bytes: impl AsRef<[u8]>, mappings: &[&str]) -> Result<Vec<Entry>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let mappings: Vec<_> = mappings.iter().map(|text| text.parse().unwrap()).collect();
    trace::read(file.path(), &mappings).map_err(|error| error.to_string())
}

/// Returns each job's submission time and duration in milliseconds, and its number of GPUs.
fn jobs(bytes: impl AsRef<[u8]>) -> Vec<(u128, u128, u32)> {
    let job = |job: Entry| (job.submitted.as_millis(), job.duration.as_millis(), job.gpus);
    read(bytes, &[]).unwrap().into_iter().map(job).collect()
}

#[test]
fn phillys_dates_are_in_utc() {
    let text = "timestamp,duration,num_gpus,gpu_time,cluster\n2017-10-09 04:20:51,111.0,8,888.0,a";
    assert_eq!(jobs(text), [(1_507_522_851_000, 111_000, 8)]);
}

#[test]
fn a_time_is_read_in_any_spelling_that_has_one_meaning() {
    for time in [
        "2017-10-09T04:20:00Z",
        "2017-10-09 12:20:00+08:00",
        "2017-10-08T23:20:00.000-0500",
        "2017-10-09 04:20:00,000",
        "2017-10-09 04:20 UTC",
        "2017/10/09 4:20",
        "20171009T042000Z",
        "09.10.2017 04:20",
        "9 Oct 2017 04:20",
        "9-Oct-17 4:20 AM",
        "October 9, 2017 4:20:00 am",
        "Mon, 09 Oct 2017 04:20:00 GMT",
        "Mon Oct  9 04:20:00 2017",
    ] {
        let text = format!("{HEADER}a,\"{time}\",1,1");
        assert_eq!(jobs(text), [(1_507_522_800_000, 1000, 1)], "{time}");
    }
    for dates in
        [["2017/10/09", "29 Oct 2017"], ["9/10/2017", "29/10/2017"], ["10/9/17", "10/29/17"]]
    {
        let read = jobs(format!("{HEADER}a,{},1,1\nb,{},1,1", dates[0], dates[1]));
        assert_eq!([read[0].0, read[1].0], [1_507_507_200_000, 1_509_235_200_000], "{dates:?}");
    }
}

#[test]
fn a_duration_is_read_in_any_spelling_that_has_one_meaning() {
    for duration in
        ["3,600.5", "3.600,5", "3 600,5", "3'600.5", "1:00:00.5", "0-01:00:00.5", "1h 500ms"]
    {
        assert_eq!(
            jobs(format!("{HEADER}a,0,\"{duration}\",1")),
            [(0, 3_600_500, 1)],
            "{duration}"
        );
    }
}

#[test]
fn the_other_rows_show_what_a_comma_or_a_point_means() {
    let first = |rows: &str| jobs(format!("submit;duration;gpus\n{rows}"))[0].1;
    assert_eq!(first("0;3,600;1\n0;0.5;1"), 3_600_000);
    assert_eq!(first("0;3,600;1\n0;0,5;1"), 3600);
    assert_eq!(first("0;3.600;1\n0;0,5;1"), 3_600_000);
    assert_eq!(first("0;3.600;1\n0;0.5;1"), 3600);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = format!("{HEADER}a,5,1.5,2\nb,0,30,1\n");
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.clone(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(',', ";").replace('.', ","),
        clean.replace(',', "\t"),
        clean.replace(',', " , "),
        format!("Jobs; with their duration, March\n\n{}", clean.replace('\n', "\n,,,\n\n")),
        clean.to_uppercase().replace('_', " "),
        format!("{HEADER}\"a,\nz\",\"5\",\"1,5\",2.0,\n{HEADER}b,0,3e1,1"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(jobs(&bytes), [(5000, 1500, 2), (0, 30_000, 1)], "{text:?}");
    }
}

#[test]
fn the_error_for_a_bad_row_has_its_line_and_cause() {
    for (row, cause) in [
        ("b,0,soon,1", "duration is `soon`, which is not a plain number"),
        ("b,0,NaN,1", "duration is `NaN`"),
        ("b,0,-1,1", "duration is `-1`, which is negative"),
        ("b,0,1e30,1", "duration is `1e30`, which is too large"),
        ("b,0,\"1,234\",1", "duration is `1,234`, which could have a decimal comma"),
        ("b,0,1,0.5", "num_gpu is `0.5`, which is not a whole number"),
        ("b,0,1,-2", "num_gpu is `-2`, which is negative"),
        ("b,0,1", "num_gpu is empty"),
        ("b,0,1,234,1", "it has more cells than the header"),
        ("\"b,0,1,1\nc,0,1,1", "a quote is opened and not closed"),
        ("b,\0", "it is not UTF-8 text"),
    ] {
        let error = read(format!("title\r\n{HEADER}a,0,1,1\r\n\r\n\n{row}"), &[]).unwrap_err();
        assert!(error.contains(&format!("line 6: {cause}")), "{error}");
    }
}

#[test]
fn a_bad_file_is_refused() {
    for (text, cause) in [
        ("", "has no rows"),
        (HEADER, "has no rows"),
        ("timestamp,duration,gpus\n43007.3323,1,1", "a spreadsheet's number for a date"),
        ("name,submit,duration,gpus\na,1,1,1\nTotal,1,1,1", "line 3: name is `Total`"),
        ("title\nsubmit,gpus\n0,1", "line 2: no column is called duration; found submit, gpus"),
        ("submit,gpus,duration,Duration\n0,1,1,2", "two columns are called duration"),
        ("submit,gpus,duration\n9/10/2017 4:20,1,1", "could begin with the day, the month"),
        ("submit,gpus,duration\n13/1/2017,1,1\n1/13/2017,1,1", "line 3: submit is `1/13/2017`"),
        ("submit,gpus,duration\n2017-10-09 04:20 CST,1,1", "written like 2017-10-09 04:20:51"),
        ("submit,gpus,duration\n2017-02-30,1,1", "written like 2017-10-09 04:20:51"),
        ("submit,gpus,duration\n2017-10-09 04:20+08,1,1\n2017-10-09 05:20,1,1", "some without"),
        ("submit_time,duration,gpus\n43007.3323,1,1\n43008,1,1", "--submit-unit"),
        ("submit_time,duration,gpus\n20171009,1,1", "--submit-unit"),
        ("submit;duration;gpus\n0;360;1\n120;5.160;2", "`5.160`, which could have a thousands"),
        ("submit;duration;gpus\n0;1.5;1\n0;1,5;1\n0;1.500;1", "could have a thousands"),
    ] {
        let error = read(text, &[]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(MAX_BYTES + 1).unwrap();
    assert!(trace::read(huge.path(), &[]).unwrap_err().to_string().contains("limit of 256 MiB"));
}

#[test]
fn a_mapping_overrides_the_usual_names_and_must_name_a_column() {
    let text = "submit,duration,gpus,took,asked,priority\n0,1,1,7,9,-3\n0,1,1,7,,";
    let entries = read(text, &["duration=Took", "estimate=asked"]).unwrap();
    let summary = |job: &Entry| (job.duration.as_secs(), job.estimate, job.priority);
    assert_eq!(summary(&entries[0]), (7, Some(Duration::from_secs(9)), -3));
    assert_eq!(summary(&entries[1]), (7, None, 0));
    assert!(read(text, &["estimate=guess"]).unwrap_err().contains("no column is called guess"));
}
