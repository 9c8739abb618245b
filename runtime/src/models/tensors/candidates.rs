//! Lists the names and layouts under which a checkpoint may store a requested tensor.

use super::*;

/// A name and layout under which a requested tensor may be stored.
pub(super) struct StoredCandidate {
    pub name: String,
    pub layout: TensorLayout,
    /// The outputs of each tensor that is stored there.
    pub parts: Vec<usize>,
    /// Which of them is requested.
    pub part: usize,
}

impl TensorBinder<'_> {
    /// Each way in which `request` may be stored, the likeliest first.
    pub(super) fn candidates(&self, request: &TensorRequest<'_>) -> Vec<StoredCandidate> {
        let layer = request.layer.map(|block| block / self.settings.family.blocks_per_layer);
        let usual = layer.map(|layer| format!("{}{layer}.", self.layer_prefix())).unwrap_or_default();
        let Some(head) = self.head else { return self.candidates_under(&usual, request) };
        let apart = head.prefixes.iter().copied().filter(|_| !self.settings.is_gguf());
        let prefixes: Vec<&str> = apart.chain([&*usual]).collect();
        let mut candidates = Vec::new();
        for mapping in head.exceptions.iter().filter(|mapping| mapping.stems.contains(&request.stem)) {
            for prefix in prefixes.iter().copied().chain([""]) {
                let name = self.name(prefix, mapping.pattern, request, "");
                candidates.push(StoredCandidate {
                    name,
                    layout: mapping.layout,
                    parts: vec![request.outputs],
                    part: 0,
                });
            }
        }
        for prefix in prefixes {
            candidates.extend(self.candidates_under(prefix, request));
        }
        candidates
    }

    /// A mapping's `pattern`, filled in. One with the layer's `{number}` is a whole name.
    fn name(&self, prefix: &str, pattern: &str, request: &TensorRequest<'_>, attention: &str) -> String {
        let prefix = if pattern.contains("{number}") { "" } else { prefix };
        let number = request.layer.unwrap_or(0).to_string();
        let block = (request.layer.unwrap_or(0) % self.settings.family.blocks_per_layer).to_string();
        let fields = [
            ("{attention}", attention),
            ("{root}", self.root),
            ("{block}", &block),
            ("{number}", &number),
            ("{stem}", request.stem),
            ("{kind}", request.kind),
            ("{part}", request.stem.split('_').find(|word| PARTS.contains(word)).unwrap_or_default()),
        ];
        fields.into_iter().fold(format!("{prefix}{pattern}"), |name, (field, value)| name.replace(field, value))
    }

    fn candidates_under(&self, prefix: &str, request: &TensorRequest<'_>) -> Vec<StoredCandidate> {
        let (naming, family) = (self.naming, self.settings.family);
        let name = |pattern: &str, attention: &str| self.name(prefix, pattern, request, attention);
        let own = family.mappings(self.settings.is_gguf());
        let usual = naming.mappings.iter().filter(|usual| own.clone().all(|own| own.pattern != usual.pattern));
        let alone = |any| StoredCandidate {
            name: name(any, ""),
            layout: TensorLayout::Plain,
            parts: vec![request.outputs],
            part: 0,
        };
        let mut candidates: Vec<StoredCandidate> = naming.any.map(alone).into_iter().collect();
        for mapping in own.clone().chain(usual) {
            let Some((parts, part)) = request.within(mapping) else { continue };
            let names = family.attention_modules.iter().map(|module| name(mapping.pattern, module));
            for name in names {
                // A mapping may give the usual name another layout.
                candidates.retain(|earlier| naming.any.is_none() || earlier.name != name);
                candidates.push(StoredCandidate { name, layout: mapping.layout, parts: parts.clone(), part });
            }
        }
        candidates
    }

    pub(super) fn is_there(&self, StoredCandidate { name, layout, .. }: &StoredCandidate) -> bool {
        match layout {
            TensorLayout::Mxfp4Blocks if self.stored.is_none() => {
                self.storage.quantization == Some(StoredQuantization::Mxfp4)
            }
            TensorLayout::Mxfp4Blocks => self.has(&format!("{name}_blocks")),
            _ => self.has(&name.replace("{expert}", "0")),
        }
    }
}
