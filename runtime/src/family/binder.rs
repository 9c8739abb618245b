//! Lists a graph's tensors, finding each one in the checkpoint and checking its shape.

use std::{collections::HashSet, ops::Range, sync::Arc};

use offload_backends::{Extent, MappedFile, Weights};
use offload_kernels::Format;
use offload_placement::{Graph, Role, Tensor, TensorId};

use super::names::{Names, Stored};
use crate::checkpoint::{Converted, Problem, StoredTensors};

/// A tensor whose stored bytes must be rewritten before a kernel can read them.
pub struct Rewrite {
    /// The tensor, which has no extents until then.
    pub tensor: TensorId,
    /// The files that `make` reads.
    pub sources: Vec<Arc<MappedFile>>,
    /// Writes its matrices into memory.
    pub make: Box<dyn Fn() -> Result<Vec<Extent>, Problem> + Send + Sync>,
}

/// Where a graph's tensors come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Files(&'a StoredTensors),
    /// Nowhere: they are taken to have this format.
    Shapes(Format),
}

/// A tensor that a graph needs.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub layer: Option<usize>,
    pub stem: &'static str,
    pub kind: &'static str,
    pub role: Role,
    pub experts: Option<usize>,
    pub outputs: usize,
    /// None for a vector.
    pub inputs: Option<usize>,
    /// The outputs before and after its own, in a container that fuses it with its siblings.
    pub neighbours: [usize; 2],
}

impl Wanted {
    pub fn vector(layer: Option<usize>, stem: &'static str, role: Role, outputs: usize) -> Wanted {
        Wanted { layer, stem, kind: "weight", role, experts: None, outputs, inputs: None, neighbours: [0; 2] }
    }

    pub fn matrix(layer: Option<usize>, stem: &'static str, role: Role, [outputs, inputs]: [usize; 2]) -> Wanted {
        Wanted { inputs: Some(inputs), ..Wanted::vector(layer, stem, role, outputs) }
    }

    /// The bias of this matrix.
    pub fn bias(self) -> Wanted {
        Wanted { kind: "bias", inputs: None, ..self }
    }

    fn name(&self, layer_prefix: &str, pattern: &str, expert: usize) -> String {
        let prefix = self.layer.map(|layer| format!("{layer_prefix}{layer}.")).unwrap_or_default();
        prefix
            + &pattern
                .replace("{stem}", self.stem)
                .replace("{kind}", self.kind)
                .replace("{expert}", &expert.to_string())
    }
}

pub(super) struct Binder<'a> {
    pub graph: Graph,
    /// Tensors in the graph's own layout, which stand in for the source's.
    pub converted: Option<&'a Converted>,
    names: &'static Names,
    source: Source<'a>,
    weights: Weights,
    used: HashSet<&'a str>,
}

impl<'a> Binder<'a> {
    pub fn new(names: &'static Names, source: Source<'a>) -> Self {
        Binder {
            graph: Graph::default(),
            converted: None,
            names,
            source,
            weights: Weights::default(),
            used: HashSet::new(),
        }
    }

    /// Each way in which `wanted` may be stored, with the name of its first stored tensor.
    fn ways(&self, wanted: &Wanted) -> impl Iterator<Item = (Stored, String)> {
        let own = self.names.tensors.iter().filter(|(stem, _)| *stem == wanted.stem).flat_map(|(_, ways)| *ways);
        self.names.any.iter().chain(own).map(|&way| {
            let (Stored::Whole(pattern) | Stored::Fused(pattern) | Stored::Apart(pattern)) = way;
            (way, wanted.name(self.names.layer_prefix, pattern, 0))
        })
    }

    /// Whether the checkpoint's files hold it.
    pub fn is_stored(&self, wanted: &Wanted) -> bool {
        matches!(self.source, Source::Files(stored) if self.ways(wanted).any(|(_, name)| stored.contains_key(&name)))
    }

    pub fn bind(&mut self, wanted: Wanted) -> Result<TensorId, Problem> {
        let (rows, columns) = wanted.inputs.map_or((1, wanted.outputs), |inputs| (wanted.outputs, inputs));
        let (name, matrices) = (wanted.name("blk.", "{stem}.{kind}", 0), wanted.experts.unwrap_or(1));
        let format = match self.source {
            Source::Shapes(format) => format,
            Source::Files(stored) => {
                let (format, extents) = match self.converted {
                    Some(converted) => converted.find(&name, [matrices, rows, columns])?,
                    None => self.locate(stored, &wanted)?,
                };
                self.weights.0.push(extents);
                format
            }
        };
        Ok(self.graph.add_tensor(Tensor { name, role: wanted.role, format, matrices, rows, columns, scale_tile: None }))
    }

    fn locate(&mut self, stored: &'a StoredTensors, wanted: &Wanted) -> Result<(Format, Vec<Extent>), Problem> {
        // With none there, reading the usual one says that it is missing.
        let (way, name) =
            self.ways(wanted).min_by_key(|(_, name)| !stored.contains_key(name)).expect("every stem is in the table");
        let alone = Wanted { neighbours: [0; 2], ..*wanted };
        match way {
            Stored::Whole(_) => self.read(stored, &name, &alone),
            Stored::Fused(_) => self.read(stored, &name, wanted),
            Stored::Apart(pattern) => {
                let one = Wanted { experts: None, ..alone };
                let (format, mut extents) = self.read(stored, &name, &one)?;
                for expert in 1..wanted.experts.unwrap_or(1) {
                    let sibling = wanted.name(self.names.layer_prefix, pattern, expert);
                    let (own_format, extent) = self.read(stored, &sibling, &one)?;
                    if own_format != format {
                        return Err(Problem::Unsupported(format!("storing `{name}` and `{sibling}` in two formats")));
                    }
                    extents.extend(extent);
                }
                Ok((format, extents))
            }
        }
    }

    /// The format of one stored tensor, and where each of the wanted matrices starts in it.
    fn read(
        &mut self,
        stored: &'a StoredTensors,
        name: &str,
        wanted: &Wanted,
    ) -> Result<(Format, Vec<Extent>), Problem> {
        let (name, tensor) =
            stored.get_key_value(name).ok_or_else(|| Problem::Invalid(format!("tensor `{name}` is missing")))?;
        self.used.insert(name);
        let unsupported = |kind: &str| Problem::Unsupported(format!("the type {kind} of tensor `{name}`"));
        let format = *tensor.format.as_ref().map_err(|kind| unsupported(kind))?;
        if wanted.inputs.is_none() && format.is_integer() {
            return Err(unsupported(format.name()));
        }
        let [before, after] = wanted.neighbours;
        let outputs = before + wanted.outputs + after;
        let expected: Vec<usize> = [wanted.experts, Some(outputs), wanted.inputs].into_iter().flatten().collect();
        // GGUF leaves out outer dimensions of one.
        let significant = |shape: &[usize]| shape.iter().copied().skip_while(|&size| size == 1).collect::<Vec<_>>();
        if significant(&tensor.shape) != significant(&expected) {
            let found = &tensor.shape;
            return Err(Problem::Invalid(format!(
                "tensor `{name}` has the shape {found:?}, but the settings call for {expected:?}"
            )));
        }
        let output_bytes = format.row_bytes(wanted.inputs.unwrap_or(1));
        let extents = (0..wanted.experts.unwrap_or(1)).map(|matrix| Extent {
            offset: tensor.start.offset + (matrix * outputs + before) * output_bytes,
            ..tensor.start.clone()
        });
        Ok((format, extents.collect()))
    }

    /// Ends the graph. A stored tensor that it does not use, outside `skipped_layers`, means another model.
    pub fn finish(self, skipped_layers: Range<usize>) -> Result<(Graph, Option<Weights>), Problem> {
        let Source::Files(stored) = self.source else { return Ok((self.graph, None)) };
        let layer_of = |name: &str| name.strip_prefix(self.names.layer_prefix)?.split_once('.')?.0.parse().ok();
        let unused = stored.keys().find(|name| {
            let is_skipped = layer_of(name).is_some_and(|layer: usize| skipped_layers.contains(&layer));
            !(self.used.contains(name.as_str()) || is_skipped || name.ends_with(self.names.rope_suffix))
        });
        match unused.filter(|_| self.converted.is_none()) {
            Some(name) => Err(Problem::Unsupported(format!("a model with the tensor `{name}`"))),
            None => Ok((self.graph, Some(self.weights))),
        }
    }
}
