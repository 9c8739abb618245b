//! Binds a program's tensors to a checkpoint's, across the names and layouts that each file format uses.

mod compressed_tensors;
pub mod names;
mod repack;
mod shards;
mod stack;
mod storage;
mod stored;

use std::{collections::HashSet, ops::Range, sync::Arc};

pub use names::*;
use offload_backends::{Extent, MappedFile, Weights};
use offload_kernels::{Format, Weight};
use offload_placement::{Program, Role, Tensor, TensorId};
use stack::{Form, Location, Stack};
use storage::{Quantization, Storage};

use super::{
    Result, Settings,
    families::{Head, towers::TowerFamily},
};
use crate::checkpoint::{Checkpoint, Converted, Problem, StoredTensors};

/// The prefix of a draft model's or an assistant's tensor names in the program.
const DRAFT_PREFIX: &str = "draft.";
/// The prefix of a vision tower's tensor names in the program.
const TOWER_PREFIX: &str = "v.";

/// A pending conversion of a tensor that no kernel can read as it is stored.
pub struct Rewrite {
    /// The tensor, which has no extents until then.
    pub tensor: TensorId,
    /// The files that `make` reads.
    pub sources: Vec<Arc<MappedFile>>,
    /// Writes its matrices into memory.
    pub make: stack::Make,
    /// Whether that copies the weights, and not only their scales.
    pub is_copy: bool,
}

/// A matrix's stem, such as `attn_q`, and its number of outputs.
pub type Part = (&'static str, usize);

/// The name, role and shape of a tensor that a program needs from the checkpoint.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub layer: Option<usize>,
    pub stem: &'static str,
    pub kind: &'static str,
    pub role: Role,
    /// The number of stacked matrices: one for each expert or head, or else one.
    pub matrices: usize,
    pub outputs: usize,
    /// One for a vector.
    pub inputs: usize,
    /// Whether the program takes all of it as one row.
    pub flat: bool,
    /// The tensors that a container may fuse it with.
    pub siblings: &'a [Part],
}

impl Request<'_> {
    /// What the program usually calls it.
    fn name(&self) -> String {
        let prefix = self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        format!("{prefix}{}.{}", self.stem, self.kind)
    }

    fn length(&self) -> usize {
        self.outputs * self.inputs
    }

    /// The bias of this matrix, or of each one of this stack.
    pub fn bias(self) -> Self {
        let [outputs, inputs] = if self.matrices > 1 { [self.matrices, self.outputs] } else { [self.outputs, 1] };
        Request { kind: "bias", matrices: 1, outputs, inputs, flat: true, ..self }
    }

    /// If `mapping` holds this tensor: the outputs of each tensor that is fused there, and this one's index among them.
    fn within(&self, mapping: &Mapping) -> Option<(Vec<usize>, usize)> {
        let part = mapping.stems.iter().position(|&stem| stem == self.stem)?;
        if (self.kind == "bias") != mapping.holds_bias() && !mapping.pattern.ends_with("{kind}") {
            return None;
        } else if mapping.stems.len() == 1 || mapping.pattern.contains("{part}") {
            return Some((vec![self.outputs], 0));
        }
        let outputs = |stem: &&str| Some(self.siblings.iter().find(|(sibling, _)| sibling == stem)?.1);
        Some((mapping.stems.iter().map(outputs).collect::<Option<_>>()?, part))
    }
}

/// A name and layout under which a requested tensor may be stored.
struct Candidate {
    name: String,
    layout: Layout,
    /// The outputs of each tensor that is stored there.
    parts: Vec<usize>,
    /// Which of them is requested.
    part: usize,
}

/// Finds each tensor that a program requests in the checkpoint, checks its shape, and records where its weights are.
pub struct Binder<'a> {
    settings: &'a Settings<'a>,
    naming: &'static Naming,
    storage: Storage,
    /// `None` for a `config.json` without weights.
    stored: Option<&'a StoredTensors>,
    used: HashSet<&'a str>,
    /// The vectors that a node applies itself, which therefore do not scale the matrix that they are named after.
    vectors: HashSet<String>,
    /// Tensors in the program's own layout, which stand in for the stored ones.
    converted: Option<&'a Converted>,
    root: &'static str,
    layer_prefix: &'static str,
    /// Set while a multi-token head is bound, whose tensors are stored apart.
    head: Option<&'static Head>,
    /// The prefix of the tensors' names in the program.
    name_prefix: &'static str,
    weights: Weights,
    rewrites: Vec<Rewrite>,
}

impl<'a> Binder<'a> {
    pub fn new(settings: &'a Settings<'a>, checkpoint: &'a Checkpoint) -> Result<Self> {
        let naming = if settings.is_gguf() { &GGUF } else { &SAFETENSORS };
        let storage = Storage::read(&settings.stated)?;
        let (stored, converted) = (checkpoint.tensors.as_ref(), checkpoint.converted.as_ref());
        let has = |name: String| stored.is_some_and(|stored| stored.contains_key(&name));
        let is_root =
            |root: &&str| ["norm", "norm_f", "embed_tokens"].iter().any(|module| has(format!("{root}{module}.weight")));
        let root = ROOTS.into_iter().find(is_root).unwrap_or(ROOTS[0]);
        let (used, vectors, weights, rewrites) = Default::default();
        Ok(Binder {
            settings,
            naming,
            storage,
            stored,
            used,
            vectors,
            converted,
            root,
            layer_prefix: naming.layer_prefix,
            head: None,
            name_prefix: "",
            weights,
            rewrites,
        })
    }

    /// For a multi-token `head`, or else for a drafter that has layers of its own.
    pub fn for_drafter(
        settings: &'a Settings<'a>,
        checkpoint: &'a Checkpoint,
        head: Option<&'static Head>,
    ) -> Result<Self> {
        let name_prefix = if head.is_some() { "" } else { DRAFT_PREFIX };
        Ok(Binder { head, name_prefix, ..Binder::new(settings, checkpoint)? })
    }

    pub fn for_tower(settings: &'a Settings<'a>, checkpoint: &'a Checkpoint, tower: &TowerFamily) -> Result<Self> {
        let layer_prefix = if settings.is_gguf() { "v.blk." } else { tower.layer_prefix };
        let bare_prefix = layer_prefix.replace("{root}", "");
        let is_bare = checkpoint.tensors.iter().flatten().any(|(name, _)| name.starts_with(&bare_prefix));
        let root = if is_bare { "" } else { ROOTS[0] };
        Ok(Binder { root, layer_prefix, name_prefix: TOWER_PREFIX, ..Binder::new(settings, checkpoint)? })
    }

    fn layer_prefix(&self) -> String {
        self.layer_prefix.replace("{root}", self.root)
    }

    /// Each way in which `request` may be stored, the likeliest first.
    fn candidates(&self, request: &Request<'_>) -> Vec<Candidate> {
        let layer = request.layer.map(|block| block / self.settings.family.blocks_per_layer);
        let usual = layer.map(|layer| format!("{}{layer}.", self.layer_prefix())).unwrap_or_default();
        let Some(head) = self.head else { return self.candidates_under(&usual, request) };
        let apart = head.prefixes.iter().copied().filter(|_| !self.settings.is_gguf());
        let prefixes: Vec<&str> = apart.chain([&*usual]).collect();
        let exceptions =
            head.exceptions.iter().filter(|mapping| mapping.stems.contains(&request.stem)).flat_map(|mapping| {
                let name = move |prefix| self.name(prefix, mapping.pattern, request, "");
                let alone = |name| Candidate { name, layout: mapping.layout, parts: vec![request.outputs], part: 0 };
                prefixes.iter().copied().chain([""]).map(name).map(alone)
            });
        exceptions.chain(prefixes.iter().flat_map(|prefix| self.candidates_under(prefix, request))).collect()
    }

    /// A mapping's `pattern`, filled in. One with the layer's `{number}` is a whole name.
    fn name(&self, prefix: &str, pattern: &str, request: &Request<'_>, attention: &str) -> String {
        let (prefix, number) =
            (if pattern.contains("{number}") { "" } else { prefix }, request.layer.unwrap_or(0).to_string());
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

    fn candidates_under(&self, prefix: &str, request: &Request<'_>) -> Vec<Candidate> {
        let (naming, family) = (self.naming, self.settings.family);
        let name = |pattern: &str, attention: &str| self.name(prefix, pattern, request, attention);
        let own = family.mappings(self.settings.is_gguf());
        let usual = naming.mappings.iter().filter(|usual| own.clone().all(|own| own.pattern != usual.pattern));
        let alone =
            |any| Candidate { name: name(any, ""), layout: Layout::Plain, parts: vec![request.outputs], part: 0 };
        let mut candidates: Vec<Candidate> = naming.any.map(alone).into_iter().collect();
        for mapping in own.clone().chain(usual) {
            let Some((parts, part)) = request.within(mapping) else { continue };
            let names = family.attention_modules.iter().map(|module| name(mapping.pattern, module));
            for name in names {
                // A mapping may give the usual name another layout.
                candidates.retain(|earlier| naming.any.is_none() || earlier.name != name);
                candidates.push(Candidate { name, layout: mapping.layout, parts: parts.clone(), part });
            }
        }
        candidates
    }

    fn is_there(&self, Candidate { name, layout, .. }: &Candidate) -> bool {
        match layout {
            Layout::Packed if self.stored.is_none() => self.storage.quantization == Some(Quantization::Mxfp4),
            Layout::Packed => self.has(&format!("{name}_blocks")),
            _ => self.has(&name.replace("{expert}", "0")),
        }
    }

    /// Whether the checkpoint's files hold it.
    pub fn is_stored(&self, request: &Request<'_>) -> bool {
        self.candidates(request).iter().any(|candidate| self.is_there(candidate))
    }

    /// Whether the original holds it, and any converted file does too.
    pub fn can_bind(&self, request: &Request<'_>) -> bool {
        self.is_stored(request) && self.converted.is_none_or(|converted| converted.has(&request.name()))
    }

    /// Fails if the files hold it, and not as these 64-bit integers.
    pub fn expect_integers(&mut self, request: &Request<'_>, expected: &[u64]) -> Result<()> {
        let mut candidates = self.candidates(request).into_iter();
        let Some(Candidate { name, .. }) = candidates.find(|candidate| self.is_there(candidate)) else { return Ok(()) };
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
    pub fn scalar_beside(&mut self, matrix: &Request<'_>, ending: &str) -> Result<Option<f32>> {
        let module = |name: &str| name.trim_end_matches("weight").trim_end_matches("linear.").to_owned();
        let mut names = self.candidates(matrix).into_iter().map(|candidate| module(&candidate.name) + ending);
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        self.read(&name, [1; 3], false)?.first_value().map(Some)
    }

    /// Counts it as used, with any scales or bias.
    pub fn skip(&mut self, request: &Request<'_>) {
        let Some(stored) = self.stored else { return };
        for candidate in self.candidates(request) {
            let module = candidate.name.trim_end_matches("weight");
            let names = stored.range(module.to_owned()..).map(|(name, _)| name.as_str());
            self.used.extend(names.take_while(|name| name.starts_with(module)));
        }
    }

    pub fn bind(&mut self, program: &mut Program, request: Request<'_>) -> Result<TensorId> {
        self.bind_as(program, request.name(), request)
    }

    pub fn bind_as(&mut self, program: &mut Program, name: String, request: Request<'_>) -> Result<TensorId> {
        let [rows, columns] = if request.flat { [1, request.length()] } else { [request.outputs, request.inputs] };
        let stack = match self.converted {
            Some(converted) => {
                let (format, extents) = converted.find(&name, [request.matrices, rows, columns])?;
                Stack { form: Form { format, rows, columns, scale_tile: None }, location: Location::Stored(extents) }
            }
            None => {
                // If none is stored, reading the likeliest gives the error that names it.
                let found = self.candidates(&request).into_iter().min_by_key(|candidate| !self.is_there(candidate));
                let found = found.ok_or_else(|| Problem::Unsupported(format!("a model with the tensor `{name}`")))?;
                let stack = self.read_candidate(&found, &request)?;
                if stack.form.rows * stack.form.columns != request.length() {
                    return Err(Problem::Unsupported(format!("storing `{name}` in `{}`", found.name)));
                }
                self.vectors.extend(request.flat.then_some(found.name));
                if request.flat { stack.reshaped(columns) } else { stack }
            }
        };
        let (Form { format, scale_tile, .. }, Request { role, matrices, .. }) = (stack.form, request);
        let name = format!("{}{name}", self.name_prefix);
        let tensor = program.add_tensor(Tensor { name, role, format, matrices, rows, columns, scale_tile });
        match stack.location {
            Location::Stored(extents) => self.weights.0.push(extents),
            Location::Made { sources, make, is_copy } => {
                self.weights.0.push(Vec::new());
                self.rewrites.push(Rewrite { tensor, sources, make, is_copy });
            }
        }
        Ok(tensor)
    }

    fn read_candidate(&mut self, candidate: &Candidate, request: &Request<'_>) -> Result<Stack> {
        let (&Candidate { ref name, layout, ref parts, part }, &Request { matrices, outputs, inputs, .. }) =
            (candidate, request);
        let (first, all): (usize, usize) = (parts[..part].iter().sum(), parts.iter().sum());
        // Without files, one expert stands for all.
        let apart = if self.stored.is_some() { matrices } else { 1 };
        let is_quantized = !request.flat && matches!(request.role, Role::Attention | Role::Ffn | Role::Expert);
        let (settings, has_plain_shape) = (self.settings, self.has_shape(name, &[matrices, all, inputs]));
        let is_fp4 = request.role == Role::Expert && self.is_fp4(&name.replace("{expert}", "0"));
        let mut read = |name: &str, shape: [usize; 3]| match layout {
            Layout::Shards => self.read_shard(name, shape),
            _ => self.read(name, shape, is_quantized),
        };
        Ok(match layout {
            Layout::Plain if parts.len() == 1 => read(name, [matrices, outputs, inputs])?,
            Layout::Plain => read(name, [matrices, all, inputs])?.cut(vec![first], parts[part]),
            Layout::Apart if is_fp4 => self.read_fp4(name, [apart, outputs, inputs])?,
            Layout::Apart | Layout::Shards => {
                let names: Vec<_> = (0..apart).map(|index| name.replace("{expert}", &index.to_string())).collect();
                let stacks = names.iter().map(|name| read(name, [1, outputs, inputs])).collect::<Result<Vec<_>>>()?;
                let form = stacks[0].form;
                if let Some(odd) = stacks.iter().position(|stack| stack.form != form) {
                    let (first, odd) = (&names[0], &names[odd]);
                    return Err(Problem::Unsupported(format!("storing `{first}` and `{odd}` in two formats")));
                }
                let locations = stacks.into_iter().map(|stack| stack.location).collect();
                Stack { form, location: Location::arranged(locations, |all| all.concat()) }
            }
            Layout::Flattened => self.read_flattened(name, [outputs, inputs])?,
            Layout::Joined if has_plain_shape => read(name, [matrices, outputs, inputs])?,
            Layout::Joined => {
                let starts = (0..matrices).map(|index| index * outputs).collect();
                read(name, [1, matrices * outputs, inputs])?.cut(starts, outputs)
            }
            Layout::Heads => {
                let is_keys = part == 0;
                let whole = read(name, [1, matrices * all, if is_keys { outputs } else { inputs }])?;
                let heads = whole.cut((0..matrices).map(|head| head * all + first).collect(), parts[part]);
                if is_keys { heads.transposed() } else { heads }
            }
            Layout::Grouped(count) => {
                let groups: usize = settings.require(count)?;
                let starts = (0..groups).map(|group| (group * all + first) / groups).collect();
                read(name, [1, all, inputs])?.gathered(starts, parts[part] / groups)
            }
            Layout::Sharded => self.read_sharded(name, parts, part, inputs)?,
            Layout::MaybeTransposed if has_plain_shape => {
                read(name, [matrices, all, inputs])?.cut(vec![first], parts[part])
            }
            Layout::MaybeTransposed => {
                read(name, [matrices, inputs, all])?.transposed().gathered(vec![first], parts[part])
            }
            Layout::Mapped(function) => read(name, [1, 1, outputs])?.mapped(function),
            Layout::Alternating => {
                let [rows, columns] = if inputs > 1 { [outputs, inputs] } else { [1, outputs] };
                read(name, [1, rows, parts.len() * columns])?.reshaped(1).alternate_rows(part, parts.len())
            }
            Layout::Transposed => read(name, [matrices, inputs, all])?.transposed().alternate_rows(part, parts.len()),
            Layout::ExpertNumbers => {
                self.read_expert_numbers(name, [outputs, inputs], settings.require("num_local_experts")?)?
            }
            Layout::Packed => self.read_packed(name, [matrices, all, inputs], [part, parts.len()])?,
        })
    }

    /// Refuses a checkpoint with an unused tensor in a layer outside `skipped_layers`, or in a module that is used,
    /// since that is a variant of the model. Other unused tensors belong to parts that text generation does not need.
    pub fn finish(self, skipped_layers: Range<usize>) -> Result<(Option<Weights>, Vec<Rewrite>)> {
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
    pub fn into_weights(self) -> (Option<Weights>, Vec<Rewrite>) {
        (self.stored.map(|_| self.weights), self.rewrites)
    }
}
