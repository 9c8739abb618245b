//! [`DynamicW4Linear`]: a linear layer on the NPU, whose input rows are quantized as they come.

use std::{
    array,
    sync::{Arc, Mutex},
    time::Instant,
};

use offload_kernels::Weight;
use offload_placement::{NpuBits, NpuShape};

use super::{
    Npu, NpuError, W4RunTimings,
    device::{CoreMask, count},
    error::ensure,
    input::PackedInput,
    matrix::{NpuMatrix, StoredRows},
    memory::DomainGuard,
    timings::ms_since,
    worker::lock,
};
use crate::cpu::memory::SharedTable;

/// The shape of a [`DynamicW4Linear`], and where it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct W4LinearConfig {
    /// Inputs, at most 65,536.
    pub k: usize,
    /// Outputs.
    pub n: usize,
    /// The fewest parts into which K is cut. A linear raises it until no input can saturate the NPU's 16-bit sums.
    pub k_splits: usize,
    /// The cores that share the outputs, from 0, 1 and 2.
    pub cores: Vec<usize>,
    /// The IOMMU domain that holds the weights, from 0 to 15. Each holds nearly 2 GiB, and one works at a time.
    pub iommu_domain_id: usize,
}

impl W4LinearConfig {
    /// One part of K, on all three cores, in domain 0.
    pub fn new(k: usize, n: usize) -> W4LinearConfig {
        W4LinearConfig { k, n, k_splits: 1, cores: (0..NpuShape::CORES).collect(), iommu_domain_id: 0 }
    }

    fn check(&self) -> Result<(), NpuError> {
        let W4LinearConfig { k, n, k_splits, ref cores, iommu_domain_id } = *self;
        ensure!((1..=NpuShape::MAX_K).contains(&k), "k is {k}, but must be from 1 to {}", NpuShape::MAX_K);
        ensure!((1..=u32::MAX as usize).contains(&n), "n is {n}, which is out of range");
        let most = k.min(NpuShape::MAX_K / NpuShape::K_STEP);
        ensure!((1..=most).contains(&k_splits), "k_splits is {k_splits}, but must be from 1 to {most}");
        let distinct = !cores.is_empty() && count(&self.mask()) == cores.len();
        ensure!(distinct, "the cores are {cores:?}, but must be some of 0, 1 and 2, each once");
        ensure!(iommu_domain_id < NpuShape::DOMAINS, "the IOMMU domain is {iommu_domain_id}, but must be from 0 to 15");
        Ok(())
    }

    fn mask(&self) -> CoreMask {
        array::from_fn(|core| self.cores.contains(&core))
    }
}

/// 4-bit weights times 8-bit activations on the NPU, bit for bit as the CPU multiplies `w4`.
///
/// Each input row gets one scale, its largest magnitude over 127. Output `i` is the exact integer sum, times that
/// scale, times row `i`'s. Inputs and outputs are dense rows of `k` and `n` floats. Nothing is rotated here: for
/// rotated weights, callers rotate the inputs.
///
/// ```no_run
/// use offload_backends::npu::{DynamicW4Linear, Npu, W4LinearConfig};
///
/// let npu = Npu::open(Npu::LIBRARY)?;
/// // The weights 7, -8, 3 and 5, whose sum is 7.
/// let linear = DynamicW4Linear::new(&npu, W4LinearConfig::new(4, 1), &[0x87, 0x53], &[1.0], &[8 * 7])?;
/// let mut output = [0.0];
/// linear.run(&[1.0, 2.0, 0.0, 127.0], &mut output)?;
/// assert_eq!(output, [626.0]);
/// # Ok::<(), offload_backends::npu::NpuError>(())
/// ```
pub struct DynamicW4Linear {
    matrix: Arc<NpuMatrix>,
    config: W4LinearConfig,
    input: Arc<Mutex<PackedInput>>,
}

impl DynamicW4Linear {
    /// Copies a matrix to the NPU, so the arguments may be freed afterwards.
    ///
    /// `packed` has `n` rows of `k` signed nibbles, the even ones low. An odd row ends with a zero nibble.
    /// Each row has a scale, and a correction that is 8 times the sum of its weights.
    pub fn new(
        npu: &Npu,
        config: W4LinearConfig,
        packed: &[u8],
        scales: &[f32],
        corrections: &[i32],
    ) -> Result<DynamicW4Linear, NpuError> {
        config.check()?;
        let k = config.k;
        let n = config.n;
        let given = [packed.len(), scales.len(), corrections.len()];
        let needed = [n * k.div_ceil(2), n, n];
        ensure!(given == needed, "{n} rows of {k} need {needed:?} bytes, scales and corrections, not {given:?}");
        let rows = packed.chunks(k.div_ceil(2));
        let is_padded = k.is_multiple_of(2) || rows.clone().all(|row| row[k / 2] < 16);
        ensure!(is_padded, "an odd row must end with a zero nibble");
        let codes = StoredRows::new(NpuBits::Four, k, config.k_splits, scales.iter().copied().zip(rows).collect());
        for (row, (&given, needed)) in corrections.iter().zip(codes.corrections()).enumerate() {
            ensure!(given == needed, "the correction of row {row} is {given}, but 8 times its sum is {needed}");
        }
        DynamicW4Linear::upload(npu, config, codes)
    }

    /// Copies a stored `w4` or `w8` matrix to the NPU. The NPU multiplies 8-bit weights too, and every method takes them.
    pub fn from_weight(npu: &Npu, config: W4LinearConfig, weight: Weight<'_>) -> Result<DynamicW4Linear, NpuError> {
        config.check()?;
        let format = weight.format();
        let given = [weight.rows(), weight.columns()];
        let needed = [config.n, config.k];
        ensure!(given == needed, "the matrix is {given:?}, but n and k are {needed:?}");
        let bits =
            NpuBits::of(format).ok_or_else(|| NpuError::Invalid(format!("the NPU does not multiply {format}")))?;
        let codes = StoredRows::new(bits, config.k, config.k_splits, stored_rows(weight).collect());
        DynamicW4Linear::upload(npu, config, codes)
    }

    fn upload(npu: &Npu, config: W4LinearConfig, codes: StoredRows<'_>) -> Result<DynamicW4Linear, NpuError> {
        let splits = StoredRows::safe_splits(std::slice::from_ref(&codes), config.k_splits);
        Ok(DynamicW4Linear::of(NpuMatrix::upload(npu, &codes, splits, config.iommu_domain_id)?, config))
    }

    pub(super) fn of(matrix: NpuMatrix, config: W4LinearConfig) -> DynamicW4Linear {
        let config = W4LinearConfig { k_splits: matrix.splits, iommu_domain_id: matrix.domain, ..config };
        DynamicW4Linear { matrix: Arc::new(matrix), config, input: Arc::default() }
    }

    /// Another linear over the same weights, which packs its rows in `input`.
    pub(super) fn with_input(&self, input: &Arc<Mutex<PackedInput>>) -> DynamicW4Linear {
        DynamicW4Linear { matrix: Arc::clone(&self.matrix), config: self.config.clone(), input: Arc::clone(input) }
    }

    /// Its configuration, with the `k_splits` that its weights need.
    pub fn config(&self) -> &W4LinearConfig {
        &self.config
    }

    /// What its weights take of the NPU's memory, padding included.
    pub fn resident_weight_bytes(&self) -> usize {
        self.matrix.shape.bytes()
    }

    /// Runs it on one core from now on, which leaves the others to other linears on other threads.
    pub fn set_single_core(&mut self, core: usize) -> Result<(), NpuError> {
        ensure!(core < NpuShape::CORES, "the core is {core}, but must be 0, 1 or 2");
        self.config.cores = vec![core];
        Ok(())
    }

    /// Builds the contexts and buffers for up to `rows` rows, which runs would otherwise build when they need them.
    ///
    /// `indexed_input` says that rows will come from [`Self::run_batch_quantized_rows`], and need no room to be
    /// quantized in. A prepared input is dropped.
    pub fn prepare_batch(&self, rows: usize, indexed_input: bool) -> Result<(), NpuError> {
        ensure!(rows.saturating_mul(self.config.k) <= u32::MAX as usize, "{rows} rows are too many for one batch");
        lock(&self.input).clear(rows, self.config.k, indexed_input);
        let (matrix, cores) = (&*self.matrix, self.config.cores.len());
        let _active = DomainGuard::enter(matrix.domain);
        let prepared = matrix.npu.on_cores(self.config.mask(), |core, place| {
            core.prepare(matrix, [place, cores], rows).map(|()| W4RunTimings::default())
        });
        prepared.map(drop)
    }

    /// Makes the views of its weights that linears of `cores` cores need to multiply by them.
    pub(super) fn prepare_lending(&self, cores: usize) -> Result<(), NpuError> {
        for place in 0..cores {
            for [inputs, outputs] in self.matrix.parts(place, cores) {
                self.matrix.part(&inputs, &outputs)?;
            }
        }
        Ok(())
    }

    /// Multiplies one row.
    pub fn run(&self, input: &[f32], output: &mut [f32]) -> Result<W4RunTimings, NpuError> {
        self.run_exactly(1, input, output)
    }

    /// Multiplies 32 rows.
    pub fn run_batch32(&self, input: &[f32], output: &mut [f32]) -> Result<W4RunTimings, NpuError> {
        self.run_exactly(32, input, output)
    }

    fn run_exactly(&self, rows: usize, input: &[f32], output: &mut [f32]) -> Result<W4RunTimings, NpuError> {
        let (given, needed) = (input.len(), rows * self.config.k);
        ensure!(given == needed, "the input has {given} values, not {needed}");
        self.run_batch(input, output)
    }

    /// Multiplies any number of rows.
    pub fn run_batch(&self, input: &[f32], output: &mut [f32]) -> Result<W4RunTimings, NpuError> {
        self.run_batch_with_weights(self, input, output)
    }

    /// Multiplies rows by the weights of another linear, on this one's cores.
    ///
    /// The two must agree in shape, width and domain, and the other may need no more `k_splits` than this has.
    /// With as many, it runs in the same contexts.
    pub fn run_batch_with_weights(
        &self,
        weights: &DynamicW4Linear,
        input: &[f32],
        output: &mut [f32],
    ) -> Result<W4RunTimings, NpuError> {
        self.check_output(self.rows_in(input.len())?, output)?;
        self.multiply(weights, output, |packed| {
            packed.pack_floats(self.matrix.npu.isa(), self.matrix.shape.bits, self.config.k, input);
            Ok(())
        })
    }

    /// Like [`Self::run_batch_with_weights`], for the rows of `table` that `indices` names. `scales` has one for each
    /// row of the table. Tokens are thus quantized once for all experts.
    pub fn run_batch_quantized_rows(
        &self,
        weights: &DynamicW4Linear,
        table: &[i8],
        scales: &[f32],
        indices: &[u32],
        output: &mut [f32],
    ) -> Result<W4RunTimings, NpuError> {
        let rows = self.rows_in(table.len())?;
        ensure!(scales.len() == rows, "the table has {rows} rows, but {} scales", scales.len());
        for &index in indices {
            ensure!((index as usize) < rows, "the table has {rows} rows, and so no row {index}");
        }
        self.check_output(indices.len(), output)?;
        self.multiply(weights, output, |packed| {
            packed.pack_indexed(self.matrix.shape.bits, self.config.k, table, scales, indices);
            Ok(())
        })
    }

    /// Quantizes and packs rows for [`Self::run_prepared`], here and in every linear that shares this one's input.
    /// They last until one of those is given other rows.
    pub fn prepare_input(&self, input: &[f32]) -> Result<W4RunTimings, NpuError> {
        self.rows_in(input.len())?;
        let (start, mut packed) = (Instant::now(), lock(&self.input));
        packed.pack_floats(self.matrix.npu.isa(), self.matrix.shape.bits, self.config.k, input);
        packed.prepared_for = Some(self.input_kind());
        let ms = ms_since(start);
        let input_scale = packed.scales().first().copied().unwrap_or_default();
        Ok(W4RunTimings { quantize_pack_ms: ms, total_ms: ms, input_scale, ..W4RunTimings::default() })
    }

    /// Multiplies the rows from [`Self::prepare_input`].
    pub fn run_prepared(&self, output: &mut [f32]) -> Result<W4RunTimings, NpuError> {
        let (values, n) = (output.len(), self.config.n);
        self.multiply(self, output, |packed| {
            ensure!(packed.prepared_for == Some(self.input_kind()), "no input is prepared, or a run has replaced it");
            let rows = packed.scales().len();
            ensure!(values == rows * n, "the output has {values} values, but {rows} prepared rows need {}", rows * n);
            Ok(())
        })
    }

    /// Uses the other linear's input from now on, so that rows are packed once for both. They must agree in K and width.
    pub fn share_input_from(&mut self, other: &DynamicW4Linear) -> Result<(), NpuError> {
        let (ours, theirs) = (self.input_kind(), other.input_kind());
        ensure!(ours == theirs, "an input for bits and k of {theirs:?} cannot serve {ours:?}");
        self.input = Arc::clone(&other.input);
        Ok(())
    }

    fn input_kind(&self) -> (NpuBits, usize) {
        (self.matrix.shape.bits, self.config.k)
    }

    fn rows_in(&self, values: usize) -> Result<usize, NpuError> {
        let k = self.config.k;
        ensure!(values.is_multiple_of(k), "the input has {values} values, which is not whole rows of {k}");
        Ok(values / k)
    }

    fn check_output(&self, rows: usize, output: &[f32]) -> Result<(), NpuError> {
        let (given, needed) = (output.len(), rows * self.config.n);
        ensure!(given == needed, "the output has {given} values, but {rows} rows need {needed}");
        Ok(())
    }

    fn check_borrowed(&self, weights: &DynamicW4Linear) -> Result<(), NpuError> {
        ensure!(self.matrix.npu.is(&weights.matrix.npu), "the weights belong to another `Npu`");
        let [ours, theirs] = [self, weights].map(|each| (each.input_kind(), each.config.n, each.matrix.domain));
        ensure!(ours == theirs, "the weights' bits, k, n and domain are {theirs:?}, but this linear's are {ours:?}");
        let (has, needs) = (self.config.k_splits, weights.config.k_splits);
        ensure!(needs <= has, "the weights need {needs} k_splits, but this linear has {has}");
        Ok(())
    }

    /// Multiplies the rows that `pack` leaves, which fill `output`.
    fn multiply(
        &self,
        weights: &DynamicW4Linear,
        output: &mut [f32],
        pack: impl FnOnce(&mut PackedInput) -> Result<(), NpuError>,
    ) -> Result<W4RunTimings, NpuError> {
        self.check_borrowed(weights)?;
        let (start, mut packed) = (Instant::now(), lock(&self.input));
        pack(&mut packed)?;
        let (quantize_pack_ms, rows) = (ms_since(start), &*packed);
        let Some(&input_scale) = rows.scales().first() else { return Ok(W4RunTimings::default()) };

        let (matrix, cores) = (&*weights.matrix, self.config.cores.len());
        let out = SharedTable::new(output, rows.scales().len(), self.config.n);
        let _active = DomainGuard::enter(matrix.domain);
        let slowest =
            matrix.npu.on_cores(self.config.mask(), |core, place| core.multiply(matrix, [place, cores], rows, out))?;
        Ok(W4RunTimings { quantize_pack_ms, total_ms: ms_since(start), input_scale, ..slowest })
    }
}

/// The scale and the weights of each row of a `w4` or `w8` matrix.
pub(super) fn stored_rows(weight: Weight<'_>) -> impl Iterator<Item = (f32, &[u8])> {
    let rows = weight.bytes().chunks(weight.row_bytes()).filter_map(<[u8]>::split_first_chunk);
    rows.map(|(scale, codes)| (f32::from_le_bytes(*scale), codes))
}
