//! Binds a program's tensors to a checkpoint's, across the names and layouts that each file format uses.

mod candidates;
mod compressed_tensors;
mod layouts;
pub mod names;
mod repack;
mod request;
mod shards;
mod stack;
mod storage;
mod stored;

use std::{collections::HashSet, ops::Range, sync::Arc};

use candidates::StoredCandidate;
pub use names::*;
use offload_backends::{Extent, MappedFile, Weights};
use offload_kernels::{Format, Weight};
use offload_placement::{Program, Role, Tensor, TensorId};
pub use request::{MatrixSpec, TensorRequest};
use stack::{Location, MatrixForm, MatrixStack};
use storage::{StorageConfig, StoredQuantization};

use super::{
    ModelSettings, Result,
    families::{DraftHead, towers::TowerFamily},
};
use crate::checkpoint::{Checkpoint, ConvertedTensors, Problem, StoredTensors};

/// The prefix of a draft model's or an assistant's tensor names in the program.
const DRAFT_PREFIX: &str = "draft.";
/// The prefix of a vision tower's tensor names in the program.
const TOWER_PREFIX: &str = "v.";

/// A pending conversion of a tensor that no kernel can read as it is stored.
pub struct TensorRewrite {
    /// The tensor, which has no extents until then.
    pub tensor: TensorId,
    /// The files that `make` reads.
    pub sources: Vec<Arc<MappedFile>>,
    /// Writes its matrices into memory.
    pub make: stack::MakeMatrices,
    /// Whether that copies the weights, and not only their scales.
    pub is_copy: bool,
}

/// Finds each tensor that a program requests in the checkpoint, checks its shape, and records where its weights are.
pub struct TensorBinder<'a> {
    settings: &'a ModelSettings<'a>,
    naming: &'static TensorNaming,
    storage: StorageConfig,
    /// `None` for a `config.json` without weights.
    stored: Option<&'a StoredTensors>,
    used: HashSet<&'a str>,
    /// The vectors that a node applies itself, which therefore do not scale the matrix that they are named after.
    vectors: HashSet<String>,
    /// Tensors in the program's own layout, which stand in for the stored ones.
    converted: Option<&'a ConvertedTensors>,
    root: &'static str,
    layer_prefix: &'static str,
    /// Set while a multi-token head is bound, whose tensors are stored apart.
    head: Option<&'static DraftHead>,
    /// The prefix of the tensors' names in the program.
    name_prefix: &'static str,
    weights: Weights,
    rewrites: Vec<TensorRewrite>,
}

impl<'a> TensorBinder<'a> {
    pub fn new(settings: &'a ModelSettings<'a>, checkpoint: &'a Checkpoint) -> Result<Self> {
        let naming = if settings.is_gguf() { &GGUF } else { &SAFETENSORS };
        let storage = StorageConfig::read(&settings.stated)?;
        let stored = checkpoint.tensors.as_ref();
        let converted = checkpoint.converted.as_ref();
        let has = |name: String| stored.is_some_and(|stored| stored.contains_key(&name));
        let is_root =
            |root: &&str| ["norm", "norm_f", "embed_tokens"].iter().any(|module| has(format!("{root}{module}.weight")));
        let root = ROOTS.into_iter().find(is_root).unwrap_or(ROOTS[0]);
        Ok(TensorBinder {
            settings,
            naming,
            storage,
            stored,
            used: HashSet::new(),
            vectors: HashSet::new(),
            converted,
            root,
            layer_prefix: naming.layer_prefix,
            head: None,
            name_prefix: "",
            weights: Weights::default(),
            rewrites: Vec::new(),
        })
    }

    /// For a multi-token `head`, or else for a drafter that has layers of its own.
    pub fn for_drafter(
        settings: &'a ModelSettings<'a>,
        checkpoint: &'a Checkpoint,
        head: Option<&'static DraftHead>,
    ) -> Result<Self> {
        let name_prefix = if head.is_some() { "" } else { DRAFT_PREFIX };
        Ok(TensorBinder { head, name_prefix, ..TensorBinder::new(settings, checkpoint)? })
    }

    pub fn for_tower(settings: &'a ModelSettings<'a>, checkpoint: &'a Checkpoint, tower: &TowerFamily) -> Result<Self> {
        let layer_prefix = if settings.is_gguf() { "v.blk." } else { tower.layer_prefix };
        let bare_prefix = layer_prefix.replace("{root}", "");
        let is_bare = checkpoint.tensors.iter().flatten().any(|(name, _)| name.starts_with(&bare_prefix));
        let root = if is_bare { "" } else { ROOTS[0] };
        Ok(TensorBinder { root, layer_prefix, name_prefix: TOWER_PREFIX, ..TensorBinder::new(settings, checkpoint)? })
    }

    fn layer_prefix(&self) -> String {
        self.layer_prefix.replace("{root}", self.root)
    }

    /// Whether the checkpoint's files hold it.
    pub fn is_stored(&self, request: &TensorRequest<'_>) -> bool {
        self.candidates(request).iter().any(|candidate| self.is_there(candidate))
    }

    /// Whether the original holds it, and any converted file does too.
    pub fn can_bind(&self, request: &TensorRequest<'_>) -> bool {
        self.is_stored(request) && self.converted.is_none_or(|converted| converted.has(&request.name()))
    }

    /// Fails if the files hold it, and not as these 64-bit integers.
    pub fn expect_integers(&mut self, request: &TensorRequest<'_>, expected: &[u64]) -> Result<()> {
        let mut candidates = self.candidates(request).into_iter();
        let Some(StoredCandidate { name, .. }) = candidates.find(|candidate| self.is_there(candidate)) else {
            return Ok(());
        };
        // A converted file leaves them out, having checked them as it was written.
        let Some(tensor) = self.find(&name, &[expected.len()])?.filter(|_| self.converted.is_none()) else {
            return Ok(());
        };
        let (stored, _) = tensor.start.file.bytes()[tensor.start.offset..].as_chunks();
        let stored = stored.iter().take(expected.len()).map(|&bytes| u64::from_le_bytes(bytes));
        if tensor.format != Err("I64".into()) || !stored.eq(expected.iter().copied()) {
            return Err(Problem::Unsupported(format!("a tensor `{name}` that does not follow from the settings")));
        }
        Ok(())
    }

    /// The number that is stored under the name of a matrix's module and this `ending`, if one is.
    pub fn scalar_beside(&mut self, matrix: &TensorRequest<'_>, ending: &str) -> Result<Option<f32>> {
        let module = |name: &str| name.trim_end_matches("weight").trim_end_matches("linear.").to_owned();
        let mut names = self.candidates(matrix).into_iter().map(|candidate| module(&candidate.name) + ending);
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        self.read(&name, [1; 3], false)?.first_value().map(Some)
    }

    /// Counts it as used, with any scales or bias.
    pub fn skip(&mut self, request: &TensorRequest<'_>) {
        let Some(stored) = self.stored else { return };
        for candidate in self.candidates(request) {
            let module = candidate.name.trim_end_matches("weight");
            let names = stored.range(module.to_owned()..).map(|(name, _)| name.as_str());
            self.used.extend(names.take_while(|name| name.starts_with(module)));
        }
    }

    pub fn bind(&mut self, program: &mut Program, request: TensorRequest<'_>) -> Result<TensorId> {
        self.bind_as(program, request.name(), request)
    }

    pub fn bind_as(&mut self, program: &mut Program, name: String, request: TensorRequest<'_>) -> Result<TensorId> {
        let [rows, columns] = if request.flat { [1, request.length()] } else { [request.outputs, request.inputs] };
        let stack = match self.converted {
            Some(converted) => {
                let (format, extents) = converted.find(&name, [request.matrices, rows, columns])?;
                MatrixStack {
                    form: MatrixForm { format, rows, columns, scale_tile: None },
                    location: Location::Stored(extents),
                }
            }
            None => {
                // If none is stored, reading the likeliest gives the error that names it.
                let found = self.candidates(&request).into_iter().min_by_key(|candidate| !self.is_there(candidate));
                let found = found.ok_or_else(|| Problem::Unsupported(format!("a model with the tensor `{name}`")))?;
                let stack = self.read_candidate(&found, &request)?;
                if stack.form.rows * stack.form.columns != request.length() {
                    return Err(Problem::Unsupported(format!("storing `{name}` in `{}`", found.name)));
                }
                if request.flat {
                    self.vectors.insert(found.name);
                    stack.reshaped(columns)
                } else {
                    stack
                }
            }
        };
        let MatrixForm { format, scale_tile, .. } = stack.form;
        let TensorRequest { role, matrices, .. } = request;
        let name = format!("{}{name}", self.name_prefix);
        let tensor = program.add_tensor(Tensor { name, role, format, matrices, rows, columns, scale_tile });
        match stack.location {
            Location::Stored(extents) => self.weights.0.push(extents),
            Location::Made { sources, make, is_copy } => {
                self.weights.0.push(Vec::new());
                self.rewrites.push(TensorRewrite { tensor, sources, make, is_copy });
            }
        }
        Ok(tensor)
    }

    /// Refuses a checkpoint with an unused tensor in a layer outside `skipped_layers`, or in a module that is used,
    /// since that is a variant of the model. Other unused tensors belong to parts that text generation does not need.
    pub fn finish(self, skipped_layers: Range<usize>) -> Result<(Option<Weights>, Vec<TensorRewrite>)> {
        let Some(stored) = self.stored else { return Ok(self.into_weights()) };
        let prefix = self.layer_prefix();
        let layer_of = |rest: &str| rest.split('.').next()?.parse().ok();
        let matters = |name: &str| match name.strip_prefix(&prefix) {
            Some(rest) => !skipped_layers.contains(&layer_of(rest).unwrap_or(usize::MAX)),
            None => name.rsplit_once('.').is_some_and(|(module, _)| self.used.contains(&*format!("{module}.weight"))),
        };
        let is_unneeded = |name: &str| self.naming.unneeded.iter().any(|ending| name.ends_with(ending));
        let unused =
            stored.keys().find(|name| !self.used.contains(name.as_str()) && !is_unneeded(name) && matters(name));
        match unused.filter(|_| self.converted.is_none()) {
            Some(name) => Err(Problem::Unsupported(format!("a model with the tensor `{name}`"))),
            None => Ok(self.into_weights()),
        }
    }

    /// Where its tensors are, unless there are no files, and which of them must be rewritten.
    pub fn into_weights(self) -> (Option<Weights>, Vec<TensorRewrite>) {
        (self.stored.map(|_| self.weights), self.rewrites)
    }
}
