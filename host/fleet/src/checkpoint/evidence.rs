//! Finds signs that a save is unfinished, by comparing it with the save before it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    listing::{EntryKind, Listing, ListingEntry},
    names::{
        describe, is_essential, is_in_numbered_save, is_log, is_trainer_state, is_weights,
        may_be_unchanged_by_a_save, pattern, save_number,
    },
};

/// A sign that a save is unfinished.
#[derive(Clone)]
pub(super) struct Flaw {
    pub why: String,
    /// The file that is missing or short.
    pub file: PathBuf,
}

impl Flaw {
    /// Picks the flaw that matters most, so that a missing report never hides missing weights.
    fn worst(flaws: impl Iterator<Item = Self>) -> Option<Self> {
        let rank = |file: &Path| (is_trainer_state(file), is_weights(file), is_essential(file));
        flaws.min_by_key(|flaw| Reverse(rank(&flaw.file)))
    }
}

/// The newest of a series of numbered saves, such as `checkpoint-1000/` after `checkpoint-500/`.
pub(super) struct NumberedSave {
    /// The save's files and folders that lie directly in the folder of the series.
    tops: BTreeSet<PathBuf>,
    /// When the save was last written to, on the machine's clock.
    pub modified: Duration,
    /// What the save lacks that the one before it has.
    pub flaw: Option<Flaw>,
}

impl NumberedSave {
    /// Finds the numbered save that was written last since `earlier`, if it has a predecessor.
    pub fn newest(listing: &Listing, earlier: &Listing) -> Option<Self> {
        let (last_written, _) = listing
            .0
            .iter()
            .filter(|(path, entry)| !earlier.has(path, entry))
            .filter(|(path, _)| !is_log(path) && is_in_numbered_save(path))
            .max_by_key(|(path, entry)| {
                (entry.modified(), path.ancestors().filter_map(save_number).last())
            })?;
        let mut outermost_first = last_written.ancestors().collect::<Vec<_>>().into_iter().rev();
        outermost_first.find_map(|top| Self::at(top, listing, earlier))
    }

    fn at(top: &Path, listing: &Listing, earlier: &Listing) -> Option<Self> {
        let folder = top.parent()?;
        let number = save_number(top)?;
        let in_series = |path: &&PathBuf| pattern(path) == pattern(top);
        let numbers = |listing: &Listing| -> BTreeSet<u64> {
            listing.0.keys().filter(in_series).filter_map(|path| save_number(path)).collect()
        };
        let numbers_now = numbers(listing);
        let numbers_earlier = numbers(earlier);
        if numbers_now.last() != Some(&number) {
            return None;
        }
        // A program may delete the previous save before it writes the next.
        let previous = *numbers_now.union(&numbers_earlier).filter(|&&it| it < number).max()?;
        let previous_listing = if numbers_now.contains(&previous) { listing } else { earlier };

        let tops = tops_of(listing, folder, number);
        let entries = listing.0.iter().filter(|(path, _)| is_below(&tops, path) && !is_log(path));
        let modified = entries.filter_map(|(_, entry)| entry.modified()).max()?;
        // A rename into place, a new `latest` link and the deletion of an old save all come after
        // a save, and all change the folder that holds the series.
        let is_finished = listing.0.get(folder)?.modified() > Some(modified);
        let expected = totals(previous_listing, &tops_of(previous_listing, folder, previous));
        let flaw = if is_finished { None } else { shortfall(&totals(listing, &tops), &expected) };
        let flaw = flaw.map(|flaw| Flaw { why: format!("{} {}", describe(top), flaw.why), ..flaw });
        Some(Self { tops, modified, flaw })
    }

    /// Returns whether some numbered save has been written since `earlier`.
    pub fn is_any_new(listing: &Listing, earlier: &Listing) -> bool {
        listing.has_new_file(earlier, |path| is_log(path) || !is_in_numbered_save(path))
    }

    pub fn contains(&self, path: &Path) -> bool {
        is_below(&self.tops, path)
    }

    pub fn name(&self) -> String {
        self.tops.first().map(|top| describe(top)).unwrap_or_default()
    }
}

fn tops_of(listing: &Listing, folder: &Path, number: u64) -> BTreeSet<PathBuf> {
    let belongs =
        |path: &&PathBuf| path.parent() == Some(folder) && save_number(path) == Some(number);
    listing.0.keys().filter(belongs).cloned().collect()
}

fn is_below(tops: &BTreeSet<PathBuf>, path: &Path) -> bool {
    path.ancestors().any(|ancestor| tops.contains(ancestor))
}

/// The files of one save that share a pattern.
struct Total<'a> {
    example: &'a Path,
    count: usize,
    bytes: u64,
}

fn totals<'a>(listing: &'a Listing, tops: &BTreeSet<PathBuf>) -> BTreeMap<String, Total<'a>> {
    let mut totals = BTreeMap::new();
    for (path, entry) in listing.files() {
        if is_below(tops, path) && !is_log(path) {
            let empty = Total { example: path, count: 0, bytes: 0 };
            let total = totals.entry(pattern(path)).or_insert(empty);
            total.count += 1;
            total.bytes = total.bytes.saturating_add(entry.size);
        }
    }
    totals
}

fn shortfall(found: &BTreeMap<String, Total>, expected: &BTreeMap<String, Total>) -> Option<Flaw> {
    Flaw::worst(expected.iter().filter_map(|(pattern, expected)| {
        let example = describe(expected.example);
        let why = match found.get(pattern).filter(|found| found.count >= expected.count) {
            None => format!("has nothing to match {example}"),
            Some(found) if is_much_shorter(found.bytes, expected.bytes) => {
                format!("is much shorter than {example}")
            }
            Some(_) => return None,
        };
        Some(Flaw { why, file: expected.example.to_owned() })
    }))
}

/// Returns whether the file at `path` was written elsewhere and then renamed, alone or with a new
/// folder.
///
/// A rename changes the folder that it leads into after the file's last write, whereas a file that
/// is written in place changes its folder before that.
pub(super) fn was_renamed(path: &Path, listing: &Listing, earlier: &Listing) -> bool {
    let modified = |path: &Path| listing.0.get(path).and_then(ListingEntry::modified);
    let arrived = |place: &Path| {
        let folder_time = place.parent().and_then(modified);
        match earlier.0.get(place).zip(listing.0.get(place)) {
            Some((old, new)) if old.is_same_file(new) => false,
            // File times are coarse, so a tie counts only if another file has been replaced.
            Some(_) => folder_time.is_none() || folder_time >= modified(path),
            None => folder_time > modified(path),
        }
    };
    path.ancestors().any(arrived)
}

/// Returns whether `size` is too far below `earlier` for a whole save. The sizes of whole saves
/// vary a little, with their metadata or their compression.
pub(super) fn is_much_shorter(size: u64, earlier: u64) -> bool {
    (size == 0 && earlier > 0) || earlier.saturating_sub(size) > (earlier / 10).max(1024)
}

/// The files of an earlier save that a program has since overwritten.
pub(super) struct Rewrite<'a> {
    listing: &'a Listing,
    earlier: &'a Listing,
    /// The path, the earlier entry and the current entry of each file.
    files: Vec<(&'a Path, &'a ListingEntry, &'a ListingEntry)>,
}

impl<'a> Rewrite<'a> {
    /// Finds the changed files that `counts` accepts by path, earlier entry and current entry.
    pub fn find(
        listing: &'a Listing,
        earlier: &'a Listing,
        counts: impl Fn(&Path, &ListingEntry, &ListingEntry) -> bool,
    ) -> Self {
        let files = listing.files().filter_map(|(path, new)| {
            let old =
                earlier.0.get(path).filter(|old| old.kind == EntryKind::File && *old != new)?;
            (!is_log(path) && counts(path, old, new)).then_some((path.as_path(), old, new))
        });
        Self { listing, earlier, files: files.collect() }
    }

    /// Returns when the last of the files was written to, on the machine's clock.
    pub fn modified(&self) -> Option<Duration> {
        self.files.iter().filter_map(|(_, _, new)| new.modified()).max()
    }

    /// Returns the earlier and the current time of the file that was written last.
    pub fn times_of_last_file(&self) -> Option<(Duration, Duration)> {
        let (_, old, new) = self.files.iter().max_by_key(|(_, _, new)| new.modified())?;
        old.modified().zip(new.modified())
    }

    /// Finds a sign that the rewrite is unfinished. The files of one save are at most `gap` apart.
    pub fn flaw(&self, gap: Duration) -> Option<Flaw> {
        Flaw::worst(self.truncated_file().into_iter().chain(self.file_not_reached(gap)))
    }

    pub fn truncated_file(&self) -> Option<Flaw> {
        let truncated =
            self.files.iter().filter(|(_, old, new)| is_much_shorter(new.size, old.size));
        Flaw::worst(truncated.map(|(path, ..)| Flaw {
            why: format!("{} is much shorter than it was", describe(path)),
            file: path.to_path_buf(),
        }))
    }

    /// Looks for a file that the earlier save wrote next, and that this one has not.
    pub fn file_not_reached(&self, gap: Duration) -> Option<Flaw> {
        let (last, old, _) = self.files.iter().max_by_key(|(_, _, new)| new.modified())?;
        let then = old.modified()?;
        // A restored file's time is in whole seconds, so a tie then says nothing about the order.
        let comes_next = |time: Duration| {
            (time > then || (time == then && then.subsec_nanos() != 0)) && time - then <= gap
        };
        let last_pattern = pattern(last);
        let is_written_each_time = |path: &Path| {
            let own = pattern(path);
            !is_log(path)
                && !may_be_unchanged_by_a_save(path)
                && (!own.contains('#') || own == last_pattern)
        };
        let not_reached = self.earlier.files().filter(|(path, entry)| {
            self.listing.has(path, entry)
                && entry.modified().is_some_and(comes_next)
                && is_written_each_time(path)
        });
        Flaw::worst(not_reached.map(|(next, _)| Flaw {
            why: format!("{} was rewritten, but {} was not", describe(last), describe(next)),
            file: next.clone(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a listing. Each entry is a path, which ends in `/` for a folder, a size and a time.
    fn listing(entries: &[(&str, u64, u32)]) -> Listing {
        let line = |(path, size, time): &(&str, u64, u32)| {
            let mode = if path.ends_with('/') { "41ed" } else { "81a4" };
            format!("{mode} {size} 1|{time}.5/./{}//\n", path.trim_matches('/'))
        };
        Listing::parse(entries.iter().map(line).collect::<String>().as_bytes()).unwrap()
    }

    #[test]
    fn a_numbered_save_is_compared_with_the_one_before() {
        let flaw = |folder_time, second: &[(&str, u64, u32)]| {
            let first = [
                ("/", 0, folder_time),
                ("step-9/", 0, 2),
                ("step-9/a", 9000, 1),
                ("step-9/b", 10, 2),
                ("step-10/", 0, 5),
            ];
            let listing = listing(&[&first, second].concat());
            NumberedSave::newest(&listing, &Listing::default()).unwrap().flaw.map(|flaw| flaw.why)
        };
        let a = ("step-10/a", 8990, 5);
        let b = ("step-10/b", 9, 6);
        assert_eq!(flaw(5, &[a, b]), None);
        assert_eq!(flaw(5, &[]).unwrap(), "step-10 has nothing to match step-9/a");
        assert_eq!(flaw(5, &[a]).unwrap(), "step-10 has nothing to match step-9/b");
        assert_eq!(flaw(7, &[a]), None, "it was renamed into place");
        let short = ("step-10/a", 4000, 5);
        assert_eq!(flaw(5, &[short, b]).unwrap(), "step-10 is much shorter than step-9/a");
    }

    #[test]
    fn a_rewrite_need_not_reach_files_that_are_saved_only_sometimes() {
        let flaw = |other: &str, other_time| {
            let earlier = listing(&[("/", 0, 1), ("last.pt", 9, 2), (other, 9, other_time)]);
            let now = listing(&[("/", 0, 1), ("last.pt", 9, 50), (other, 9, other_time)]);
            Rewrite::find(&now, &earlier, |_, _, _| true)
                .flaw(Duration::from_secs(2))
                .map(|flaw| flaw.why)
        };
        assert_eq!(flaw("optim.pt", 3).unwrap(), "last.pt was rewritten, but optim.pt was not");
        for (other, time) in [("best.pt", 3), ("epoch-3.pt", 3), ("vocab", 1), ("eval.json", 9)] {
            assert_eq!(flaw(other, time), None, "{other}");
        }
    }
}
