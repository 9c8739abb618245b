//! A model's program: its tensors, caches and graphs, with shapes checked as each node is added.

use std::{ops::Index, sync::Arc};

use offload_kernels::{Format, Rope};
use serde::{Deserialize, Serialize};

use crate::{Cache, Graph, Node, Op, Port, Rows, ShardTensor, Tensor, Unit, UnitKind, Value};

macro_rules! lists {
    ($($id:ident indexes $list:ident: $item:ty;)*) => {$(
        #[doc = concat!("An index into [`Program::", stringify!($list), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $id(pub usize);

        impl Program {
            #[doc = concat!("All its ", stringify!($list), ", in the order in which they were added.")]
            pub fn $list(&self) -> &[$item] {
                &self.$list
            }
        }

        impl Index<$id> for Program {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$list[id.0]
            }
        }
    )*};
}

lists! {
    TensorId indexes tensors: Tensor;
    ValueId indexes values: Value;
    NodeId indexes nodes: Node;
    RopeId indexes ropes: Rope;
    CacheId indexes caches: Cache;
    GraphId indexes graphs: Graph;
}

impl GraphId {
    /// The first graph, which turns tokens into logits.
    pub const TEXT: GraphId = GraphId(0);
    /// The second graph, in a program that has a [`DraftKind`]. Its logits guess what the first will give.
    pub const DRAFT: GraphId = GraphId(1);
}

/// The kind of drafter that a program has for speculative decoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftKind {
    /// A multi-token head. It fills a cache of its own from each row's features and the token that follows.
    Head,
    /// Gemma 4's assistant: a head that takes only the last row's features, and attends to the text graph's caches.
    Assistant,
    /// A smaller model, which takes only tokens.
    Model,
}

/// A model's whole computation: one or more graphs, which share weights and caches. Every node follows those it reads.
///
/// Backends rely on its shapes for memory safety, so its methods panic at anything that does not fit.
/// Shapes from files must be checked before.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Shared by the many copies that a search makes.
    tensors: Arc<Vec<Tensor>>,
    ropes: Vec<Rope>,
    caches: Vec<Cache>,
    values: Vec<Value>,
    nodes: Vec<Node>,
    pub(super) graphs: Vec<Graph>,
    pub(super) draft_kind: Option<DraftKind>,
    /// Where the last graph's values begin.
    first_value: usize,
    /// The unit that new nodes join.
    unit: Unit,
    /// Describes the last tensors, if experts have been sharded over ranks.
    pub(super) shard_tensors: Arc<Vec<ShardTensor>>,
    /// The program that this is one rank's slice of.
    pub(super) whole: Option<Arc<Program>>,
}

impl Default for Program {
    /// An empty program, whose text graph has begun.
    fn default() -> Program {
        Program {
            tensors: Arc::default(),
            ropes: Vec::new(),
            caches: Vec::new(),
            values: Vec::new(),
            nodes: Vec::new(),
            graphs: vec![Graph::default()],
            draft_kind: None,
            first_value: 0,
            unit: Unit::default(),
            shard_tensors: Arc::default(),
            whole: None,
        }
    }
}

impl Program {
    /// Adds a tensor. Any number of nodes may read it.
    pub fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        Arc::make_mut(&mut self.tensors).push(tensor);
        TensorId(self.tensors.len() - 1)
    }

    /// Changes the format in which a tensor is stored.
    pub fn set_format(&mut self, id: TensorId, format: Format, scale_tile: Option<[usize; 2]>) {
        let tensor = &mut Arc::make_mut(&mut self.tensors)[id.0];
        (tensor.format, tensor.scale_tile) = (format, scale_tile);
    }

    /// Adds a rotary position embedding.
    pub fn add_rope(&mut self, rope: Rope) -> RopeId {
        self.ropes.push(rope);
        RopeId(self.ropes.len() - 1)
    }

    /// Adds a cache, for [`Program::push_with`].
    pub fn add_cache(&mut self, cache: Cache) -> CacheId {
        self.caches.push(cache);
        CacheId(self.caches.len() - 1)
    }

    /// Begins another graph. It cannot read the values of those before it.
    pub fn begin_graph(&mut self) -> GraphId {
        self.first_value = self.values.len();
        self.graphs.push(Graph { nodes: self.nodes.len()..self.nodes.len(), ..Graph::default() });
        GraphId(self.graphs.len() - 1)
    }

    /// A copy of a program of one graph, in which [`GraphId::DRAFT`] has begun. Tensors and caches keep their ids.
    pub fn with_draft_graph(&self, kind: DraftKind) -> Program {
        let mut program = if kind == DraftKind::Head { self.with_features_of_every_row() } else { self.clone() };
        assert_eq!(program.begin_graph(), GraphId::DRAFT);
        Program { draft_kind: Some(kind), ..program }
    }

    /// A copy whose text graph computes features for every row, and only then drops the rows that want no logits.
    fn with_features_of_every_row(&self) -> Program {
        let (tensors, ropes, caches) = (Arc::clone(&self.tensors), self.ropes.clone(), self.caches.clone());
        let mut wide = Program { tensors, ropes, caches, ..Program::default() };
        let features = self.output(GraphId::TEXT, Port::Features).expect("a text graph has features");
        let mut renamed = vec![ValueId(0); self.values.len()];
        for node in &self.nodes {
            let inputs: Vec<ValueId> = node.inputs.iter().map(|input| renamed[input.0]).collect();
            wide.enter(node.unit);
            let outputs = match node.op {
                Op::KeepWanted => &inputs,
                _ => wide.push_with(node.op.clone(), &inputs, node.caches.clone()),
            };
            for (old, &new) in node.outputs.iter().zip(outputs) {
                renamed[old.0] = new;
            }
            if node.outputs.contains(&features) {
                wide.add_output(Port::Features, renamed[features.0]);
                [renamed[features.0]] = wide.push(Op::KeepWanted, &[renamed[features.0]]);
            }
        }
        for &(port, value) in self[GraphId::TEXT].outputs.iter().filter(|(port, _)| *port != Port::Features) {
            wide.add_output(port, renamed[value.0]);
        }
        wide
    }

    /// The kind of its [`GraphId::DRAFT`], if it has one.
    pub fn draft_kind(&self) -> Option<DraftKind> {
        self.draft_kind
    }

    /// Whether a draft graph takes the text graph's [`Port::Features`].
    pub fn drafts_from_features(&self) -> bool {
        matches!(self.draft_kind, Some(DraftKind::Head | DraftKind::Assistant))
    }

    /// Gives the current graph an input, with a row for each row of a batch.
    pub fn add_input(&mut self, port: Port, width: usize) -> ValueId {
        let value = self.add_value(Value { width, rows: Rows::All });
        self.current_graph().inputs.push((port, value));
        value
    }

    /// Makes a result of one of the current graph's nodes its output.
    pub fn add_output(&mut self, port: Port, value: ValueId) {
        let nodes = self.current_graph().nodes.clone();
        assert!(self.nodes[nodes].iter().rev().any(|node| node.outputs.contains(&value)), "no node makes {port:?}");
        self.current_graph().outputs.push((port, value));
    }

    /// Puts the nodes that follow in `unit`, which may have some already. Experts go to their own unit of its layer.
    pub fn enter(&mut self, unit: Unit) {
        self.unit = unit;
    }

    /// Appends a node, with any caches that it needs to itself, and returns its `N` outputs.
    pub fn push<const N: usize>(&mut self, op: Op, inputs: &[ValueId]) -> [ValueId; N] {
        let caches = op.caches().into_iter().map(|cache| self.add_cache(cache)).collect();
        let outputs = self.push_with(op, inputs, caches);
        outputs.try_into().unwrap_or_else(|outputs| panic!("the outputs are {outputs:?}, and not {N}"))
    }

    /// Appends a node that uses these caches, which others may share, and returns its outputs.
    pub fn push_with(&mut self, op: Op, inputs: &[ValueId], caches: Vec<CacheId>) -> &[ValueId] {
        assert!(caches.iter().map(|&cache| self[cache]).eq(op.caches()), "{op:?} needs other caches");
        assert!(inputs.iter().all(|input| input.0 >= self.first_value), "an input belongs to another graph");
        let input_rows = inputs.first().map_or(Rows::All, |&first| self[first].rows);
        assert!(inputs.iter().all(|&input| self[input].rows == input_rows), "rows differ");
        let rows = if matches!(op, Op::KeepWanted | Op::JoinRows(_)) { Rows::Wanted } else { input_rows };

        let input_widths: Vec<usize> = inputs.iter().map(|&input| self[input].width).collect();
        let widths = op.output_widths(self, &input_widths);
        let widths = widths.unwrap_or_else(|| panic!("{op:?} cannot take the widths {input_widths:?}"));
        let outputs = widths.into_iter().map(|width| self.add_value(Value { width, rows })).collect();
        let kind = if matches!(op, Op::Experts(_)) { UnitKind::Experts } else { self.unit.kind };
        let node = Node { op, inputs: inputs.to_vec(), outputs, caches, unit: Unit { kind, ..self.unit } };
        assert!(rows == Rows::All || !node.fills_cache(), "a cache needs every row");
        let needs_positions = matches!(node.op, Op::ScaleByPosition(_) | Op::Rotate { .. } | Op::ImageRows(_));
        assert!(rows == Rows::All || !needs_positions, "only whole batches have positions");
        let is_filled = |cache| node.fills_cache() || self.nodes.iter().any(|earlier| earlier.caches.contains(cache));
        assert!(node.caches.iter().all(is_filled), "no earlier node fills the cache");
        self.nodes.push(node);
        self.current_graph().nodes.end += 1;
        &self.nodes[self.nodes.len() - 1].outputs
    }

    pub(crate) fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    fn current_graph(&mut self) -> &mut Graph {
        self.graphs.last_mut().expect("a program has a graph")
    }

    /// A copy without nodes, which lowering then adds with [`Program::set_nodes`].
    pub(crate) fn without_nodes(&self) -> Program {
        Program {
            tensors: Arc::clone(&self.tensors),
            ropes: self.ropes.clone(),
            caches: self.caches.clone(),
            values: self.values.clone(),
            nodes: Vec::with_capacity(self.nodes.len()),
            graphs: self.graphs.clone(),
            shard_tensors: Arc::clone(&self.shard_tensors),
            whole: self.whole.clone(),
            ..*self
        }
    }

    /// Appends the nodes of a graph. Graphs must get theirs in order.
    pub(crate) fn set_nodes(&mut self, graph: GraphId, nodes: impl Iterator<Item = Node>) {
        let start = self.nodes.len();
        self.nodes.extend(nodes);
        self.graphs[graph.0].nodes = start..self.nodes.len();
    }

    /// The nodes of one graph.
    pub fn nodes_of(&self, graph: GraphId) -> &[Node] {
        &self.nodes[self[graph].nodes.clone()]
    }

    /// The graph that a node is in.
    pub fn graph_of(&self, node: NodeId) -> GraphId {
        GraphId(self.graphs.partition_point(|graph| graph.nodes.end <= node.0))
    }

    /// The caches that a graph fills.
    pub fn caches_of(&self, graph: GraphId) -> impl Iterator<Item = Cache> + Clone {
        let filling = self.nodes_of(graph).iter().filter(|node| node.fills_cache());
        filling.flat_map(|node| &node.caches).map(|&cache| self[cache])
    }

    /// Whether a graph keeps a recurrent state.
    pub fn is_recurrent(&self, graph: GraphId) -> bool {
        self.caches_of(graph).any(|cache| matches!(cache, Cache::State { .. }))
    }

    /// Whether attention is bidirectional within an image, whose rows must then share a batch.
    pub fn sees_images_whole(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Attention { shape, .. } if !shape.is_causal))
    }

    /// The value of one of a graph's outputs, if it has that one.
    pub fn output(&self, graph: GraphId, port: Port) -> Option<ValueId> {
        self[graph].outputs.iter().find(|(each, _)| *each == port).map(|&(_, value)| value)
    }

    /// The value that holds the text graph's logits.
    pub fn logits(&self) -> ValueId {
        self.output(GraphId::TEXT, Port::Logits).expect("the text graph has logits")
    }

    /// The number of tokens that a graph takes. A draft model's may differ from the text graph's, by padding.
    pub fn vocabulary(&self, graph: GraphId) -> usize {
        let rows_of = |node: &Node| if let Op::Embed { table, .. } = node.op { Some(self[table].rows) } else { None };
        let logits = self.output(GraphId::TEXT, Port::Logits).map_or(0, |logits| self[logits].width);
        self.nodes_of(graph).iter().filter_map(rows_of).min().unwrap_or(logits)
    }

    /// The number of weights in the model.
    pub fn parameters(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.matrices as u64 * tensor.matrix_parameters()).sum()
    }

    /// The size of one sequence's recurrent state, in all caches together.
    pub fn state_bytes(&self) -> usize {
        self.caches.iter().map(|cache| if let Cache::State { bytes } = cache { *bytes } else { 0 }).sum()
    }

    /// The node that produces one of `reader`'s inputs, unless it comes through a port. It is seldom far back.
    pub(crate) fn producer(&self, reader: NodeId, input: usize) -> Option<NodeId> {
        let value = self[reader].inputs[input];
        self.nodes[..reader.0].iter().rposition(|node| node.outputs.contains(&value)).map(NodeId)
    }

    /// The router of an [`Op::Experts`] node, looking past any [`Op::Claim`].
    pub(crate) fn router(&self, experts: NodeId) -> Option<NodeId> {
        let producer = self.producer(experts, 1)?;
        if matches!(self[producer].op, Op::Claim(_)) { self.producer(producer, 0) } else { Some(producer) }
    }

    /// How many of a row's choices an [`Op::Experts`] node multiplies, on average: identities and other ranks take
    /// their shares.
    pub(crate) fn experts_multiplied(&self, experts: NodeId) -> f64 {
        let share = match self.router(experts).map(|router| &self[router].op) {
            Some(Op::Route { routing, .. }) => routing.stored_experts() as f64 / routing.experts as f64,
            _ => 1.0,
        };
        let subset = if let Op::Experts(gated) = self[experts].op { self.shard_tensor(gated.gate) } else { None };
        share * subset.map_or(1.0, |subset| subset.shard.share) * self.experts_used(&self[experts]) as f64
    }

    /// How many experts each row of an [`Op::Experts`] node chooses.
    pub fn experts_used(&self, node: &Node) -> usize {
        self[node.inputs[1]].width / 2
    }
}
