//! Parses the names of GGUF files, to find models, their parts, and the `mtp-` and `mmproj` files that go with them.

/// The file name prefixes of draft models.
const DRAFTERS: [&str; 3] = ["eagle3-", "dflash-", "dspark-"];

/// The file name prefix of a multi-token prediction head.
const MTP_PREFIX: &str = "mtp-";
/// What the file name of a vision tower contains.
const MMPROJ: &str = "mmproj";
/// The formats of a vision tower, in order of preference. Towers are trained in BF16.
const TOWER_TAGS: [&str; 4] = ["bf16", "f16", "q8_0", "f32"];

/// The parsed file name of a GGUF model, which may be split into numbered parts.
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

    /// The end of the name, where publishers put the quantization: `Q4_K_M`, `UD-Q4_K_XL`.
    pub fn tag(&self) -> &'a str {
        let start = self.stem.rfind(['-', '.', '/']).map_or(0, |separator| separator + 1);
        &self.stem[self.stem[..start].strip_suffix("UD-").map_or(start, str::len)..]
    }

    /// The stem without its folders, in lower case.
    fn lower_name(&self) -> String {
        self.stem.rsplit('/').next().unwrap_or(self.stem).to_ascii_lowercase()
    }

    /// Whether it is a multi-token head.
    pub fn is_head(&self) -> bool {
        self.lower_name().starts_with(MTP_PREFIX)
    }

    /// This model's multi-token head among these files. Its name must be the model's, but for `mtp-` and the tags.
    /// Of several, it is the one with the same tag, or else that in Q8_0.
    pub fn head_among<'b>(&self, paths: impl IntoIterator<Item = &'b String>) -> Option<GgufName<'b>> {
        let names = |name: &GgufName<'_>, prefix: &str| {
            let whole = name.lower_name().strip_prefix(prefix)?.to_owned();
            let untagged = whole[..whole.len().saturating_sub(name.tag().len() + 1)].to_owned();
            Some([whole, untagged])
        };
        let own = names(self, "")?;
        let is_ours = |head: &GgufName<'_>| {
            names(head, MTP_PREFIX).is_some_and(|names| names.iter().any(|name| !name.is_empty() && own.contains(name)))
        };
        let heads = paths.into_iter().filter_map(|path| GgufName::parse(path)).filter(is_ours);
        heads.min_by_key(|head| ([self.tag(), "Q8_0"].map(|tag| !head.tag().eq_ignore_ascii_case(tag)), head.stem))
    }

    /// The words of the name that identify the model: not its quantization, `mmproj` or `model`.
    fn own_words(&self) -> Vec<String> {
        let (name, tag) = (self.lower_name(), self.tag().to_ascii_lowercase());
        let is_tag = |word: &str| {
            word.trim_start_matches("ud-").starts_with(['q', 'i', 't', 'f', 'b', 'm', 'n'])
                && word.contains(char::is_numeric)
        };
        let untagged = name.strip_suffix(&tag).filter(|rest| !rest.is_empty() && is_tag(&tag)).unwrap_or(&name);
        let words = untagged
            .split(['-', '.', '_'])
            .filter(|word| !["", MMPROJ, "model"].contains(word) && !TOWER_TAGS.contains(word));
        words.map(str::to_owned).collect()
    }

    /// Whether it is a vision tower.
    pub fn is_tower(&self) -> bool {
        self.lower_name().contains(MMPROJ)
    }

    /// This model's vision tower among these files. Its name must be the model's, but for `mmproj` and the tags.
    /// One that names no model will do where all the models are this one, in some quantization.
    pub fn tower_among<'b>(&self, paths: impl IntoIterator<Item = &'b String> + Clone) -> Option<GgufName<'b>> {
        let own = self.own_words();
        let is_alone = GgufName::models(paths.clone()).iter().all(|model| model.own_words() == own);
        let is_ours = |tower: &GgufName<'_>| tower.own_words() == own || is_alone && tower.own_words().is_empty();
        let files = paths.into_iter().filter_map(|path| GgufName::parse(path));
        let towers = files.filter(|file| file.is_tower() && !file.lower_name().starts_with("._")).filter(is_ours);
        towers.min_by_key(|tower| (TOWER_TAGS.map(|tag| !tower.tag().eq_ignore_ascii_case(tag)), tower.stem))
    }

    /// The paths of its files, in order.
    pub fn files(&self) -> Vec<String> {
        match self.parts {
            None => vec![format!("{}.gguf", self.stem)],
            Some(parts) => (1..=parts).map(|part| format!("{}-{part:05}-of-{parts:05}.gguf", self.stem)).collect(),
        }
    }
}

/// Whether a file is an `mmproj`, an importance matrix, a drafter, or one of macOS's `._` files.
fn is_companion(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let lower = name.to_ascii_lowercase();
    // Further in, `-MTP-` and `-DSpark-` mark whole models that have such a head.
    let is_drafter = DRAFTERS.iter().any(|mark| lower.starts_with(mark) || name.contains(mark));
    is_drafter
        || lower.contains(MMPROJ)
        || lower.ends_with(".imatrix.gguf")
        || ["imatrix", MTP_PREFIX, "._"].iter().any(|mark| lower.starts_with(mark))
}
