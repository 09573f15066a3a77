//! Reads the files of a project.

use std::path::Path;

use crate::Error;

/// Returns a project file's bytes, if it exists.
pub(super) type Read<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>, Error>;

/// Returns whether `pip install` can build this folder.
pub(super) fn is_buildable(folder: &Path, read: Read) -> Result<bool, Error> {
    for name in ["pyproject.toml", "setup.py"] {
        if read(&folder.join(name))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) fn read_text(path: &Path, read: Read) -> Result<Option<String>, Error> {
    Ok(read(path)?.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

pub(super) fn read_toml(path: &Path, read: Read) -> Result<Option<toml::Value>, Error> {
    let Some(text) = read_text(path, read)? else { return Ok(None) };
    match text.parse() {
        Ok(table) => Ok(Some(toml::Value::Table(table))),
        Err(error) => {
            let problem = toml::de::Error::message(&error);
            Err(Error::invalid_project(format!("{} is not valid TOML: {problem}", path.display())))
        }
    }
}
