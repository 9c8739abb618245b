//! offload's own small files: JSON objects whose first key names their kind and gives their version.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use offload_placement::Hardware;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Error, checkpoint::read_text_from};

/// The version of profiles and plans that this release writes, and the latest that it reads.
pub(crate) const VERSION: u64 = 1;
/// No such file is larger, so a model that is named by mistake is not read whole.
const MOST_BYTES: u64 = 16 << 20;

pub(crate) fn refusal(path: &Path, problem: impl Display) -> Error {
    Error::Stored { path: path.to_owned(), problem: problem.to_string() }
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<T, Error> {
    let file = File::open(path).map_err(|error| refusal(path, error))?;
    let text = read_text_from(file.take(MOST_BYTES), path)?;
    let foreign = |why: &dyn Display| refusal(path, format_args!("this is not an offload {kind}: {why}"));
    let value: Value = serde_json::from_str(&text).map_err(|error| foreign(&error))?;
    match value[format!("offload_{kind}")].as_u64() {
        Some(1..=VERSION) => serde_json::from_value(value).map_err(|error| foreign(&error)),
        Some(other) => {
            Err(refusal(path, format_args!("this {kind} has version {other}, but this offload reads {VERSION}")))
        }
        None => Err(foreign(&format_args!("it has no version under `offload_{kind}`"))),
    }
}

pub(crate) fn write(path: &Path, kind: &str, content: &impl Serialize) -> Result<(), Error> {
    let key = format!("offload_{kind}");
    let mut fields = Map::from_iter([(key.clone(), VERSION.into())]);
    if let Value::Object(content) = serde_json::to_value(content).map_err(|error| refusal(path, error))? {
        fields.extend(content);
    }
    replace(path, &key, &format!("{:#}\n", Value::Object(fields)))
}

/// Writes a file all at once. It replaces only an empty file, or one that has `mark` near its start, as `text` must.
pub fn replace(path: &Path, mark: &str, text: &str) -> Result<(), Error> {
    let attempt = || -> io::Result<()> {
        // A link keeps pointing where it did.
        let target = fs::canonicalize(path).unwrap_or(path.to_owned());
        if let Ok(found) = fs::metadata(path) {
            if !found.is_file() {
                return fs::write(path, text);
            }
            let mut start = Vec::new();
            File::open(path)?.take(256).read_to_end(&mut start)?;
            if !start.is_empty() && !String::from_utf8_lossy(&start).contains(mark) {
                return Err(io::Error::other("a file of another kind is there; remove it, or choose another name"));
            }
        }
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        // The draft's name would mean nothing to the user.
        let mut draft = builder.tempfile_in(target.parent().unwrap_or(&target)).map_err(|error| error.kind())?;
        draft.write_all(text.as_bytes())?;
        Ok(draft.persist(&target).map(drop)?)
    };
    attempt().map_err(|error| refusal(path, error))
}

/// Reads what `offload devices --save` wrote.
pub fn read_profile(path: &Path) -> Result<Hardware, Error> {
    let hardware: Hardware = read(path, "profile")?;
    hardware.validate().map_err(|problem| refusal(path, problem))?;
    Ok(hardware)
}

/// Saves the devices with their budgets and rates.
pub fn write_profile(path: &Path, hardware: &Hardware) -> Result<(), Error> {
    write(path, "profile", hardware)
}
