//! The parameters of hyper-connections, which keep several residual streams side by side in one row.

/// The most streams that the kernels take.
pub const MAX_STREAMS: usize = 8;

/// Manifold-constrained hyper-connections: how a block reads its streams, and how they mix as they pass it.
///
/// Its logits are a product of the whole row. Each is divided by the row's root mean square, scaled and biased. They
/// come in up to three sections, each with one scale:
///
/// 1. One for each stream. The block reads the sum of the streams, each times `sigmoid(logit) + eps`.
/// 2. One for each stream: the gate through which it takes the block's result.
/// 3. A row for each stream, which says where it goes. Each row becomes its softmax plus `eps`. Then the columns are
///    divided by their sums plus `eps`, and so are, in each further round, the rows and again the columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperConnection {
    /// At most [`MAX_STREAMS`].
    pub streams: usize,
    /// Added to the row's mean square.
    pub norm_eps: f32,
    /// Keeps weights and sums away from zero.
    pub eps: f32,
    /// Rounds of Sinkhorn's normalization. With none, it only reads the streams, and has only the first section.
    pub rounds: usize,
}

impl HyperConnection {
    /// The most rounds that the kernels take.
    pub const MAX_ROUNDS: usize = 256;

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        (1..=MAX_STREAMS).contains(&self.streams) && self.rounds <= HyperConnection::MAX_ROUNDS
    }

    /// How many sections its logits have.
    pub fn sections(&self) -> usize {
        if self.rounds == 0 { 1 } else { 3 }
    }

    /// The logits of all sections.
    pub fn logits(&self) -> usize {
        if self.rounds == 0 { self.streams } else { self.streams * (2 + self.streams) }
    }
}
