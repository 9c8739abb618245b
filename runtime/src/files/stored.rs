//! Reads and writes offload's own JSON files, whose first key names their kind and gives their version.

use std::{fmt::Display, path::Path};

use offload_placement::{Hardware, Tier};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::{
    Draft, Error,
    checkpoint::{limits::MAX_SETTINGS_BYTES, read_text_up_to},
    files::stored_hardware::StoredHardware,
};

/// The latest version of profiles and plans. It only adds to version 1: several GPUs, and labels such as `gpu:1`.
const VERSION: u64 = 2;

/// The earliest version that can describe this hardware, so that earlier releases read all that they can.
pub(crate) fn version_for(hardware: &Hardware) -> u64 {
    if hardware.of_tier(Tier::Gpu).count() > 1 { VERSION } else { 1 }
}

/// A short checksum, by which a file says what it was made for.
pub(crate) fn checksum(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}

pub(crate) fn refusal(path: &Path, problem: impl Display) -> Error {
    Error::Stored { path: path.to_owned(), problem: problem.to_string() }
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<T, Error> {
    read_up_to(path, kind, VERSION)
}

/// Reads a JSON file of this kind, whose version is at most `latest`.
#[doc(hidden)]
pub fn read_up_to<T: DeserializeOwned>(path: &Path, kind: &str, latest: u64) -> Result<T, Error> {
    let text = read_text_up_to(path, MAX_SETTINGS_BYTES)?;
    let foreign = |why: &dyn Display| refusal(path, format_args!("this is not an offload {kind}: {why}"));
    let value: Value = serde_json::from_str(&text).map_err(|error| foreign(&error))?;
    match value[format!("offload_{kind}")].as_u64() {
        // Read from the text again, so that an error has its line.
        Some(version) if (1..=latest).contains(&version) => {
            serde_json::from_str(&text).map_err(|error| foreign(&error))
        }
        Some(other) => {
            Err(refusal(path, format_args!("this {kind} has version {other}, but this offload reads 1 to {latest}")))
        }
        None => Err(foreign(&format_args!("`offload_{kind}`, its version, is missing or not an integer"))),
    }
}

/// Begins a file of this kind.
#[doc(hidden)]
pub fn draft(path: &Path, kind: &str) -> Result<Draft, Error> {
    Ok(Draft::create(path, format!("{{\"offload_{kind}\"").as_bytes())?)
}

/// Writes one, with its kind and its version.
#[doc(hidden)]
pub fn write(draft: Draft, kind: &str, version: u64, content: &impl Serialize) -> Result<(), Error> {
    let mut fields = Map::from_iter([(format!("offload_{kind}"), version.into())]);
    if let Value::Object(content) = json!(content) {
        fields.extend(content);
    }
    Ok(draft.finish_with(&format!("{:#}\n", Value::Object(fields)))?)
}

/// Begins a file for [`Model::save_plan`](crate::Model::save_plan).
pub fn plan_draft(path: &Path) -> Result<Draft, Error> {
    draft(path, "plan")
}

/// Begins a file for [`write_profile`].
pub fn profile_draft(path: &Path) -> Result<Draft, Error> {
    draft(path, "profile")
}

/// Reads what `offload devices --save` wrote.
pub fn read_profile(path: &Path) -> Result<Hardware, Error> {
    read::<StoredHardware>(path, "profile")?.read().map_err(|problem| refusal(path, problem))
}

/// Saves the devices with their budgets and rates.
pub fn write_profile(draft: Draft, hardware: &Hardware) -> Result<(), Error> {
    write(draft, "profile", version_for(hardware), &StoredHardware::new(hardware))
}

/// The devices as a profile lists them.
pub fn profile_json(hardware: &Hardware) -> Value {
    json!(StoredHardware::new(hardware))
}
