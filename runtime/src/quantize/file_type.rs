//! llama.cpp's file types, such as `q4_k_m`, and the format that each gives to each kind of matrix.

use offload_kernels::Format;

macro_rules! file_types {
    ($($name:ident is mostly $format:ident,)*) => {
        /// A mix of formats that `llama-quantize` writes. offload runs such files and plans for them, but cannot make
        /// one.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum FileType {
            $(#[doc = concat!("Mostly ", stringify!($format), ".")] $name,)*
        }

        impl FileType {
            /// Every file type.
            pub const ALL: &[FileType] = &[$(FileType::$name),*];

            /// The name, as it stands in the names of files.
            pub const fn name(self) -> &'static str {
                match self { $(FileType::$name => stringify!($name),)* }
            }

            const fn usual_format(self) -> Format {
                match self { $(FileType::$name => Format::$format,)* }
            }
        }
    };
}

file_types! {
    IQ1_S is mostly IQ1_S,
    IQ1_M is mostly IQ1_M,
    IQ2_XXS is mostly IQ2_XXS,
    IQ2_XS is mostly IQ2_XS,
    IQ2_S is mostly IQ2_XS,
    IQ2_M is mostly IQ2_S,
    IQ3_XXS is mostly IQ3_XXS,
    IQ3_XS is mostly IQ3_S,
    IQ3_S is mostly IQ3_S,
    IQ3_M is mostly IQ3_S,
    IQ4_XS is mostly IQ4_XS,
    IQ4_NL is mostly IQ4_NL,
    Q2_K_S is mostly Q2_K,
    Q2_K is mostly Q2_K,
    Q3_K_S is mostly Q3_K,
    Q3_K_M is mostly Q3_K,
    Q3_K_L is mostly Q3_K,
    Q4_K_S is mostly Q4_K,
    Q4_K_M is mostly Q4_K,
    Q5_K_S is mostly Q5_K,
    Q5_K_M is mostly Q5_K,
    Q6_K is mostly Q6_K,
    Q4_1 is mostly Q4_1,
    Q5_0 is mostly Q5_0,
    Q5_1 is mostly Q5_1,
    MXFP4_MOE is mostly Q8_0,
}

/// The kinds of matrix that a file type tells apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MatrixKind {
    /// A table that is only looked up.
    Embedding,
    /// The head, or a table of a model whose head is tied.
    Head,
    Query,
    Key,
    Value,
    AttentionOutput,
    GateOrUp,
    Down,
    Other,
}

/// The facts about a matrix that decide its format.
#[derive(Clone, Copy)]
pub(super) struct MatrixInfo {
    pub kind: MatrixKind,
    pub is_expert: bool,
    pub columns: usize,
    pub layer: usize,
    /// Its place among the model's matrices of its kind, and their number.
    pub rank: usize,
    pub peers: usize,
    pub model: ModelShape,
}

/// The facts about the whole model that affect the choice of formats.
#[derive(Clone, Copy)]
pub(super) struct ModelShape {
    pub layers: usize,
    pub experts: usize,
    /// Query heads for each KV head.
    pub group: usize,
}

impl ModelShape {
    /// With this much grouped-query attention, the value matrix is small, and cheap to keep precise.
    fn has_few_values(self) -> bool {
        self.group >= 4
    }

    /// Mixtral, whose attention is a small part of it.
    fn has_eight_experts(self) -> bool {
        self.experts == 8
    }

    /// Llama 70B and Qwen2 72B.
    fn is_70b(self) -> bool {
        self.layers == 80 && self.group > 1 && self.experts == 0
    }
}

/// llama.cpp's `use_more_bits`: the first and the last eighth, and every third between them.
fn is_favored(index: usize, count: usize) -> bool {
    !is_in_middle(index, count) || (index - count / 8) % 3 == 2
}

fn is_in_middle(index: usize, count: usize) -> bool {
    (count / 8..7 * count / 8).contains(&index)
}

/// `format`, or llama.cpp's fallback for it if its blocks do not divide a row.
fn fitted(format: Format, columns: usize) -> Format {
    use Format::*;
    let with_small_blocks = match format {
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS => IQ4_NL,
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    };
    [format, with_small_blocks].into_iter().find(|format| columns.is_multiple_of(format.block_weights())).unwrap_or(F16)
}

// The `IQ` types are taken to be made with an importance matrix, and the others without. Each rule gives `None` for the
// usual format.
impl FileType {
    /// The type with this name, in any case. As for `llama-quantize`, `q4_k` is short for `q4_k_m`.
    pub fn named(name: &str) -> Option<FileType> {
        let find = |name: &str| FileType::ALL.iter().copied().find(|each| each.name().eq_ignore_ascii_case(name));
        let is_short = name.to_ascii_lowercase().ends_with("_k");
        find(name).or_else(|| find(&format!("{name}_m")).filter(|_| is_short))
    }

    pub(super) fn format_of(self, matrix: MatrixInfo) -> Format {
        let special = match matrix.kind {
            _ if self == FileType::MXFP4_MOE => matrix.is_expert.then_some(Format::MXFP4),
            MatrixKind::Embedding => self.embedding(),
            MatrixKind::Head => Some(self.head(matrix.columns)),
            _ if self.has_two_bits_at_most() => self.with_two_bits_at_most(matrix),
            MatrixKind::Key | MatrixKind::Value if matrix.model.has_eight_experts() => Some(Format::Q8_0),
            MatrixKind::Query | MatrixKind::Key => self.query_or_key(),
            MatrixKind::Value => Some(self.value(matrix)),
            MatrixKind::AttentionOutput => self.attention_output(matrix.model),
            MatrixKind::GateOrUp => self.gate_or_up(matrix),
            MatrixKind::Down => self.down(matrix),
            MatrixKind::Other => None,
        };
        fitted(special.unwrap_or(self.usual_format()), matrix.columns)
    }

    fn has_two_bits_at_most(self) -> bool {
        use FileType::*;
        matches!(self, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ2_M)
    }

    fn embedding(self) -> Option<Format> {
        use FileType::*;
        match self {
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS => Some(Format::Q2_K),
            IQ2_S | IQ2_M | IQ3_XXS => Some(Format::IQ3_S),
            _ => None,
        }
    }

    fn head(self, columns: usize) -> Format {
        if !columns.is_multiple_of(self.usual_format().block_weights()) {
            Format::Q8_0
        } else if self.has_two_bits_at_most() || self == FileType::IQ3_XXS {
            Format::Q5_K
        } else {
            Format::Q6_K
        }
    }

    fn with_two_bits_at_most(self, MatrixInfo { kind, rank, model, .. }: MatrixInfo) -> Option<Format> {
        use FileType::*;
        // These types raise their delicate matrices to the format of their embedding.
        let raised = self.embedding();
        match (kind, self) {
            (MatrixKind::Value, _) if model.has_few_values() || model.experts >= 4 => Some(Format::Q4_K),
            (MatrixKind::Value, _) => raised,
            (MatrixKind::Key, _) if model.has_eight_experts() => Some(Format::Q4_K),
            (MatrixKind::Down, _) if rank < model.layers / 8 => raised,
            (MatrixKind::AttentionOutput, _) if model.has_eight_experts() => Some(Format::Q5_K),
            (MatrixKind::AttentionOutput, IQ1_S | IQ1_M) => Some(Format::IQ2_XXS),
            (MatrixKind::AttentionOutput, IQ2_S | IQ2_M) => raised,
            _ => None,
        }
    }

    fn query_or_key(self) -> Option<Format> {
        match self {
            FileType::IQ3_XXS => Some(Format::IQ2_S),
            FileType::IQ3_XS => Some(Format::IQ3_XXS),
            _ => None,
        }
    }

    fn value(self, MatrixInfo { rank, peers, model, .. }: MatrixInfo) -> Format {
        use FileType::*;
        let format = match self {
            Q2_K_S | Q2_K | IQ3_XXS | IQ3_XS | IQ3_S if model.has_few_values() => Format::Q4_K,
            IQ4_XS | IQ4_NL if model.has_few_values() => Format::Q5_K,
            Q2_K => Format::Q3_K,
            Q3_K_M if rank < 2 => Format::Q5_K,
            Q3_K_M | IQ3_M => Format::Q4_K,
            Q3_K_L => Format::Q5_K,
            Q4_K_S if rank < 4 => Format::Q5_K,
            Q4_K_M | Q5_K_M if is_favored(rank, peers) => Format::Q6_K,
            _ => self.usual_format(),
        };
        if model.is_70b() && matches!(format, Format::Q3_K | Format::Q4_K) { Format::Q5_K } else { format }
    }

    fn attention_output(self, model: ModelShape) -> Option<Format> {
        use FileType::*;
        match self {
            Q2_K_S | Q3_K_L | Q5_K_S | Q5_K_M | Q6_K | Q4_1 | Q5_0 | Q5_1 if model.has_eight_experts() => None,
            _ if model.has_eight_experts() => Some(Format::Q5_K),
            IQ3_XXS => Some(Format::IQ3_S),
            Q2_K => Some(Format::Q3_K),
            Q3_K_M | IQ3_M => Some(Format::Q4_K),
            Q3_K_L => Some(Format::Q5_K),
            _ => None,
        }
    }

    fn gate_or_up(self, MatrixInfo { layer, model, .. }: MatrixInfo) -> Option<Format> {
        (self == FileType::IQ3_XS && is_in_middle(layer, model.layers)).then_some(Format::IQ3_XXS)
    }

    fn down(self, MatrixInfo { layer, model, .. }: MatrixInfo) -> Option<Format> {
        use FileType::*;
        let is_early = layer < model.layers / 8;
        let is_favored = is_favored(layer, model.layers);
        match self {
            Q2_K_S | IQ3_M if is_early => Some(Format::Q4_K),
            IQ3_M if is_favored && model.has_eight_experts() => Some(Format::Q4_K),
            Q2_K => Some(Format::Q3_K),
            Q3_K_M if layer < model.layers / 16 => Some(Format::Q5_K),
            Q3_K_M => Some(Format::Q4_K),
            Q3_K_L => Some(Format::Q5_K),
            Q4_K_S if is_early => Some(Format::Q5_K),
            Q4_K_M | Q5_K_M if is_favored => Some(Format::Q6_K),
            _ => None,
        }
    }
}
