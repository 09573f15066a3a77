//! Reads a Markdown page's code blocks, links and headings.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::world::checkout;

pub struct Page {
    /// The path from the repository's root.
    pub path: PathBuf,
    pub blocks: Vec<Block>,
    /// The destinations of its links and images.
    pub links: Vec<String>,
    /// The names by which a link can refer to its headings.
    pub anchors: Vec<String>,
}

pub struct Block {
    pub language: String,
    /// What follows the language on the opening line, such as `file=train.py`.
    pub attribute: String,
    pub text: String,
}

/// Returns the paths, from the repository's root, of the files that are not ignored or frozen.
pub fn repository_files() -> Vec<PathBuf> {
    let root = checkout();
    let entries = ignore::WalkBuilder::new(&root).require_git(false).build().flatten();
    entries
        .filter(|entry| entry.path().is_file())
        .map(|entry| entry.path().strip_prefix(&root).unwrap().to_owned())
        .filter(|path| !path.starts_with("tests/released"))
        .collect()
}

impl Page {
    pub fn all() -> Vec<Self> {
        let is_page = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "md");
        repository_files().into_iter().filter(is_page).map(Self::read).collect()
    }

    pub fn read(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self::parse(path, &fs::read_to_string(checkout().join(path)).unwrap())
    }

    pub fn parse(path: &Path, markdown: &str) -> Self {
        let mut blocks = Vec::new();
        let mut links = Vec::new();
        let mut headings = Vec::new();
        let mut info = String::new();
        let mut text = String::new();
        for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    info = match kind {
                        CodeBlockKind::Fenced(info) => info.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::Text(part) | Event::Code(part) => text.push_str(&part),
                Event::End(TagEnd::Heading(_)) => headings.push(text.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    let (language, attribute) = info.split_once(' ').unwrap_or((&info, ""));
                    blocks.push(Block {
                        language: language.into(),
                        attribute: attribute.into(),
                        text: text.clone(),
                    });
                }
                _ => {}
            }
        }
        Self { path: path.into(), blocks, links, anchors: anchors(&headings) }
    }

    pub fn blocks_in(&self, language: &str) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(move |block| block.language == language)
    }
}

/// Names each heading as GitHub does: in lower case, with hyphens for spaces, with no other
/// punctuation, and with a number if the name is taken.
fn anchors(headings: &[String]) -> Vec<String> {
    let mut uses = HashMap::<String, usize>::new();
    let mut anchors = Vec::new();
    for heading in headings {
        let mut name = heading.to_lowercase().replace(' ', "-");
        name.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let earlier = uses.entry(name.clone()).or_default();
        anchors.push(if *earlier == 0 { name } else { format!("{name}-{earlier}") });
        *earlier += 1;
    }
    anchors
}
