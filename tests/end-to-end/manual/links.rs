//! Tests that every link leads somewhere, and that every page can be reached from the README.

use std::{fs, path::Path};

use itertools::Itertools;
use regex::Regex;
use url::Url;

use super::page::{Page, repository_files};
use crate::world::checkout;

/// Returns what is wrong with a link on `page`, if anything.
fn problem(page: &Page, link: &str) -> Option<&'static str> {
    // Tests contact no other site, so only the form of such a link can be checked.
    if let Ok(url) = Url::parse(link) {
        return (url.scheme() != "https").then_some("is not HTTPS");
    }
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = checkout().join(&page.path).with_file_name(file);
    let anchors = match target.canonicalize() {
        _ if file.is_empty() => page.anchors.clone(),
        Err(_) => return Some("names no file"),
        Ok(target) if !target.starts_with(checkout()) => return Some("leaves the repository"),
        Ok(_) if anchor.is_empty() => return None,
        Ok(target) => Page::read(target).anchors,
    };
    (!anchors.iter().any(|name| name == anchor)).then_some("names no heading")
}

fn problems(page: &Page) -> Vec<String> {
    let describe = |link: &String| {
        problem(page, link).map(|problem| format!("{}: {link} {problem}", page.path.display()))
    };
    page.links.iter().filter_map(describe).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = Page::all();
    assert!(pages.iter().map(|page| page.links.len()).sum::<usize>() > 300);
    let problems = pages.iter().flat_map(problems).join("\n");
    assert!(problems.is_empty(), "{problems}");
}

#[test]
fn each_kind_of_broken_link_is_found() {
    let markdown = "# The `run` command\n# Again\n# Again\n\
        [good](#the-run-command) [good](#again-1) [good](../README.md#limits) [good](../examples)\n\
        [bad](#again-2) [bad](../README.md#nothing) ![bad](gone.png) [bad](../..) [bad](http://a.example)";
    assert_eq!(
        problems(&Page::parse(Path::new("docs/new.md"), markdown)),
        [
            "docs/new.md: #again-2 names no heading",
            "docs/new.md: ../README.md#nothing names no heading",
            "docs/new.md: gone.png names no file",
            "docs/new.md: ../.. leaves the repository",
            "docs/new.md: http://a.example is not HTTPS",
        ]
    );
}

#[test]
fn the_readme_links_to_every_page_of_the_docs() {
    let linked = Page::read("README.md").links;
    let missing = Page::all()
        .into_iter()
        .map(|page| page.path)
        .filter(|path| path.starts_with("docs") && !linked.iter().any(|link| path == link))
        .collect_vec();
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn every_page_that_the_code_mentions_exists() {
    let mention = Regex::new(r"\bdocs/[a-z/-]+\.md(#[a-z-]+)?").unwrap();
    let mut mentions = Page::parse(Path::new("code"), "");
    for path in repository_files().into_iter().filter(|path| !path.ends_with("manual/links.rs")) {
        let text = fs::read_to_string(checkout().join(path)).unwrap_or_default();
        mentions.links.extend(mention.find_iter(&text).map(|found| found.as_str().to_owned()));
    }
    assert!(mentions.links.len() > 50);
    assert_eq!(problems(&mentions), Vec::<String>::new());
}
