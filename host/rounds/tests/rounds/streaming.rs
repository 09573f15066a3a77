//! Tests averaging while the results are still arriving.

use std::{fs::File, os::unix::fs::FileExt, sync::mpsc, thread};

use schedhost_rounds::{Contribution, ProgressWriter, RoundOptions, WeightsFile, advance};

use crate::{fixtures::*, round::new_model_paths};

const ELEMENTS: usize = 1 << 21;

/// Averages a result of which only the first half has arrived, and checks that the start of the new
/// model can be read by then. Returns the new model, if there is one.
fn average_in_two_halves(rest_arrives: bool) -> Option<Contents> {
    let folder = TempFolder::new();
    let constant = |value| single_tensor(f32s(&vec![value; ELEMENTS])).serialize();
    let mut base = new_model_paths(&folder);
    base.weights = folder.write(&constant(0.0));
    let next = new_model_paths(&folder);
    let result = constant(3.0);
    let (first, rest) = result.split_at(result.len() / 2);
    let path = folder.write(first);
    let arrival = ProgressWriter::default();
    arrival.add(0..first.len() as u64);
    let open = |max_bytes| WeightsFile::open_growing(&path, arrival.progress(), max_bytes);
    assert!(open(result.len() as u64 - 1).is_err(), "the header claims more than may come");
    let checkpoint = open(u64::MAX).unwrap();

    let (sender, outputs) = mpsc::channel();
    let pending = thread::scope(|scope| {
        let average = scope.spawn(|| {
            let results = [Contribution { checkpoint, weight: 1.0 }];
            advance(&base, &results, &RoundOptions::default(), &next, |it| sender.send(it).unwrap())
        });
        let output = outputs.recv().unwrap();
        let offset = output.size - 3 * ELEMENTS as u64;
        output.progress.wait_for(offset + 4).unwrap();
        let mut value = [0; 4];
        output.file.read_exact_at(&mut value, offset).unwrap();
        assert_eq!(f32::from_le_bytes(value), 3.0);

        if rest_arrives {
            let file = File::options().write(true).open(&path).unwrap();
            file.write_all_at(rest, first.len() as u64).unwrap();
            arrival.add(first.len() as u64..result.len() as u64);
        }
        drop(arrival);
        assert_eq!(output.progress.wait_for(output.size).is_ok(), rest_arrives);
        average.join().unwrap()
    });
    assert!(!next.weights.exists(), "nothing is in place before the commit");
    let model = pending.ok().map(|pending| pending.commit().map(|_| Contents::load(&next.weights)));
    assert_eq!(folder.count(), 2 + usize::from(rest_arrives));
    model.map(Result::unwrap)
}

#[test]
fn the_new_model_can_be_read_before_the_results_have_arrived() {
    assert!(average_in_two_halves(true) == Some(single_tensor(f32s(&vec![3.0; ELEMENTS]))));
}

#[test]
fn a_result_that_never_arrives_ends_the_average_and_its_readers() {
    assert!(average_in_two_halves(false).is_none());
}
