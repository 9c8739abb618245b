//! Small chat templates, each with the restrictions and omissions of some published ones.

macro_rules! template {
    ($name:literal) => {
        include_str!(concat!("../../../fixtures/text/templates/", $name, ".jinja"))
    };
}

pub const THINKER: &str = template!("thinker");
pub const ALTERNATING: &str = template!("alternating");
pub const ONE_CALL: &str = template!("one-call");
pub const CHANNELS: &str = template!("channels");
pub const JSON_ARGUMENTS: &str = template!("json-arguments");
pub const TWO_ROLES: &str = template!("two-roles");
pub const DEMANDING: &str = template!("demanding");
pub const FOLDED_SYSTEM: &str = template!("folded-system");
pub const BARE_KEYS: &str = template!("bare-keys");

pub const ALL: [(&str, &str); 10] = [
    ("plain", crate::text::replies::PLAIN),
    ("thinker", THINKER),
    ("alternating", ALTERNATING),
    ("one-call", ONE_CALL),
    ("channels", CHANNELS),
    ("json-arguments", JSON_ARGUMENTS),
    ("two-roles", TWO_ROLES),
    ("demanding", DEMANDING),
    ("folded-system", FOLDED_SYSTEM),
    ("bare-keys", BARE_KEYS),
];
