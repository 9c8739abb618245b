//! What the names of GGUF files say: which hold a language model, and which are parts of one.

/// What starts the name of a file that drafts tokens for another model.
const DRAFTERS: [&str; 3] = ["eagle3-", "dflash-", "dspark-"];

/// One GGUF model, whole or in numbered parts.
pub(crate) struct GgufName<'a> {
    /// The path, less the part's number and the extension.
    pub stem: &'a str,
    parts: Option<u32>,
}

impl<'a> GgufName<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let stem = path.strip_suffix(".gguf")?;
        let number = |text: &str| text.parse::<u32>().ok().filter(|&number| text.len() == 5 && number > 0);
        let split = || {
            let (rest, parts) = stem.rsplit_once("-of-")?;
            let (stem, part) = rest.rsplit_once('-')?;
            number(part).and(Some(Self { stem, parts: Some(number(parts)?) }))
        };
        Some(split().unwrap_or(Self { stem, parts: None }))
    }

    /// The language models among these files. One that is there both whole and in parts counts once, as whole.
    pub fn models(paths: impl IntoIterator<Item = &'a String>) -> Vec<Self> {
        let candidates = paths.into_iter().filter(|path| !is_companion(path));
        let mut models: Vec<_> = candidates.filter_map(|path| Self::parse(path)).collect();
        models.sort_by_key(|model| (model.stem, model.parts));
        models.dedup_by_key(|model| model.stem);
        models
    }

    /// The paths of its files, in order.
    pub fn files(&self) -> Vec<String> {
        match self.parts {
            None => vec![format!("{}.gguf", self.stem)],
            Some(parts) => (1..=parts).map(|part| format!("{}-{part:05}-of-{parts:05}.gguf", self.stem)).collect(),
        }
    }
}

/// Whether it is a projector, an importance matrix, a drafter, or what macOS leaves beside a file on a foreign disk.
fn is_companion(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let lower = name.to_ascii_lowercase();
    // Further in, `-MTP-` and `-DSpark-` mark whole models that have such a head.
    let is_drafter = DRAFTERS.iter().any(|mark| lower.starts_with(mark) || name.contains(mark));
    is_drafter
        || lower.contains("mmproj")
        || lower.ends_with(".imatrix.gguf")
        || ["imatrix", "mtp-", "._"].iter().any(|mark| lower.starts_with(mark))
}
