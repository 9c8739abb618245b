//! Slices, transposes and converts stacks of stored matrices: in place where possible, or else by a deferred copy.

use offload_kernels::cpu::dequantize;
use rayon::prelude::*;

use super::*;

/// A deferred conversion, which writes matrices into memory and returns where they are.
pub type MakeMatrices = Arc<dyn Fn() -> Result<Vec<Extent>> + Send + Sync>;

/// The shape and format of each matrix of a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixForm {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub scale_tile: Option<[usize; 2]>,
}

impl MatrixForm {
    fn bytes(&self) -> usize {
        self.rows * self.format.row_bytes(self.columns)
    }

    /// The shape of a matrix's scales.
    pub fn tiles(&self) -> Option<[usize; 2]> {
        self.scale_tile.map(|[rows, columns]| [self.rows.div_ceil(rows), self.columns.div_ceil(columns)])
    }

    fn view<'a>(&self, extent: &'a Extent) -> Weight<'a> {
        let weight = Weight::new(self.format, self.rows, self.columns, &extent.file.bytes()[extent.offset..]);
        let scales = self.scale_tile.zip(extent.scales.as_ref());
        scales.map_or(weight, |(tile, (file, offset))| weight.with_scales(tile, &file.bytes()[*offset..]))
    }
}

/// Where a stack's matrices come from: the mapped files, or a deferred conversion.
#[derive(Clone)]
pub enum Location {
    Stored(Vec<Extent>),
    /// They exist only once `make` has read `sources`.
    Made {
        sources: Vec<Arc<MappedFile>>,
        make: MakeMatrices,
        /// Whether it copies the weights. If not, it makes only their scales, and they stay in their files.
        is_copy: bool,
    },
}

impl Location {
    pub fn extents(&self) -> Result<Vec<Extent>> {
        match self {
            Location::Stored(extents) => Ok(extents.clone()),
            Location::Made { make, .. } => make(),
        }
    }

    fn sources(&self) -> Vec<Arc<MappedFile>> {
        match self {
            Location::Stored(extents) => {
                let scales = extents.iter().filter_map(|extent| Some(&extent.scales.as_ref()?.0));
                extents.iter().map(|extent| &extent.file).chain(scales).cloned().collect()
            }
            Location::Made { sources, .. } => sources.clone(),
        }
    }

    fn is_copy(&self) -> bool {
        matches!(self, Location::Made { is_copy: true, .. })
    }

    /// Marks the matrices as scales, so that converting them does not count as a copy of weights.
    pub fn into_scales(self) -> Location {
        match self {
            Location::Made { sources, make, .. } => Location::Made { sources, make, is_copy: false },
            stored => stored,
        }
    }

    /// Defers `work`, which copies the matrices of `locations` into another form.
    pub fn made_from(
        locations: Vec<Location>,
        work: impl Fn(Vec<Vec<Extent>>) -> Result<Vec<Extent>> + Send + Sync + 'static,
    ) -> Location {
        Location::deferred(locations, true, work)
    }

    fn deferred(
        locations: Vec<Location>,
        is_copy: bool,
        work: impl Fn(Vec<Vec<Extent>>) -> Result<Vec<Extent>> + Send + Sync + 'static,
    ) -> Location {
        let mut sources: Vec<_> = locations.iter().flat_map(Location::sources).collect();
        sources.sort_by_key(Arc::as_ptr);
        sources.dedup_by_key(|file| Arc::as_ptr(file));
        let make = move || work(locations.iter().map(Location::extents).collect::<Result<_>>()?);
        Location::Made { sources, make: Arc::new(make), is_copy }
    }

    /// Applies `work`, which only rearranges extents. It is deferred only if one of `locations` is.
    pub fn arranged(
        locations: Vec<Location>,
        work: impl Fn(Vec<Vec<Extent>>) -> Vec<Extent> + Send + Sync + 'static,
    ) -> Location {
        let stored =
            |location: &Location| if let Location::Stored(extents) = location { Some(extents.clone()) } else { None };
        let is_copy = locations.iter().any(Location::is_copy);
        match locations.iter().map(stored).collect() {
            Some(extents) => Location::Stored(work(extents)),
            None => Location::deferred(locations, is_copy, move |extents| Ok(work(extents))),
        }
    }
}

/// A stack of matrices with one shape and format, such as a layer's experts.
#[derive(Clone)]
pub struct MatrixStack {
    pub form: MatrixForm,
    pub location: Location,
}

/// Allocates a matrix of `form` for each of `origins`. `fill` gets its index, and writes its bytes and then any scales.
pub fn write(form: MatrixForm, origins: &[Extent], fill: impl Fn(usize, &mut [u8]) + Sync) -> Result<Vec<Extent>> {
    let Some(first) = origins.first() else { return Ok(Vec::new()) };
    let stride = form.bytes() + form.tiles().map_or(0, |[down, across]| Format::F32.row_bytes(down * across));
    let file = Arc::new(MappedFile::in_memory(first.file.path(), origins.len() * stride, |bytes| {
        bytes.par_chunks_exact_mut(stride).enumerate().for_each(|(index, matrix)| fill(index, matrix));
    })?);
    let extent = |start| Extent {
        scales: form.scale_tile.map(|_| (Arc::clone(&file), start + form.bytes())),
        ..Extent::new(&file, start)
    };
    Ok((0..origins.len()).map(|index| extent(index * stride)).collect())
}

impl MatrixStack {
    /// Each matrix, as `fill` writes it in another form.
    fn rewritten(self, form: MatrixForm, fill: impl Fn(Weight<'_>, &mut [u8]) + Send + Sync + 'static) -> MatrixStack {
        let work = move |from: Vec<Vec<Extent>>| {
            write(form, &from[0], |index, out| fill(self.form.view(&from[0][index]), out))
        };
        MatrixStack { form, location: Location::made_from(vec![self.location], work) }
    }

    /// Reads a matrix of one value.
    pub fn first_value(&self) -> Result<f32> {
        let mut value = [0.0];
        dequantize(self.form.view(&self.location.extents()?[0]), 0, &mut value);
        Ok(value[0])
    }

    /// In F32, which holds any format without loss.
    pub fn widened(self) -> MatrixStack {
        let form = MatrixForm { format: Format::F32, scale_tile: None, ..self.form };
        if form == self.form { self } else { self.mapped(|value| value) }
    }

    /// In F32, with `function` applied to each value.
    pub fn mapped(self, function: fn(f32) -> f32) -> MatrixStack {
        let form = MatrixForm { format: Format::F32, scale_tile: None, ..self.form };
        self.rewritten(form, move |matrix, out| {
            for (row, values) in bytemuck::cast_slice_mut(out).chunks_exact_mut(form.columns).enumerate() {
                dequantize(matrix, row, values);
                values.iter_mut().for_each(|value: &mut f32| *value = function(*value));
            }
        })
    }

    /// A matrix for each range of `rows` rows that begins at one of `starts`, in each matrix.
    pub fn cut(self, starts: Vec<usize>, rows: usize) -> MatrixStack {
        let whole = self.form;
        let tile_rows = whole.scale_tile.map_or(1, |[tile_rows, _]| tile_rows);
        let shares_tiles = |start: &usize| start.is_multiple_of(tile_rows) || start % tile_rows + rows <= tile_rows;
        if !starts.iter().all(shares_tiles) {
            return self.widened().cut(starts, rows);
        }
        let scale_row_bytes = Format::F32.row_bytes(whole.tiles().map_or(0, |[_, across]| across));
        let part = move |matrix: &Extent, start: usize| Extent {
            file: Arc::clone(&matrix.file),
            offset: matrix.offset + start * whole.format.row_bytes(whole.columns),
            scales: matrix.scales.clone().map(|(file, offset)| (file, offset + start / tile_rows * scale_row_bytes)),
        };
        let parts = move |from: Vec<Vec<Extent>>| {
            from[0].iter().flat_map(|matrix| starts.iter().map(|&start| part(matrix, start))).collect()
        };
        MatrixStack { form: MatrixForm { rows, ..whole }, location: Location::arranged(vec![self.location], parts) }
    }

    /// Of each matrix, a copy of the ranges of `rows` rows that begin at `starts`, one after the other.
    pub fn gathered(self, starts: Vec<usize>, rows: usize) -> MatrixStack {
        let form = MatrixForm { rows: starts.len() * rows, ..self.form };
        if form == self.form {
            return self;
        }
        let tile_rows = form.scale_tile.map_or(1, |[tile_rows, _]| tile_rows);
        if !starts.iter().chain([&rows]).all(|row| row.is_multiple_of(tile_rows)) {
            return self.widened().gathered(starts, rows);
        }
        self.rewritten(form, move |matrix, out| {
            let (values, scales) = out.split_at_mut(form.bytes());
            for (out, start) in values.chunks_exact_mut(rows * matrix.row_bytes()).zip(&starts) {
                out.copy_from_slice(&matrix.bytes()[start * matrix.row_bytes()..][..out.len()]);
            }
            let Some([_, across]) = form.tiles() else { return };
            let first_rows = starts.iter().flat_map(|&start| (start..start + rows).step_by(tile_rows));
            let gathered = first_rows.flat_map(|row| (0..across).map(move |tile| matrix.tile_scale(row, tile)));
            for (out, scale) in scales.as_chunks_mut().0.iter_mut().zip(gathered) {
                *out = scale.to_le_bytes();
            }
        })
    }

    /// The same values in rows of `columns`.
    pub fn reshaped(self, columns: usize) -> MatrixStack {
        let plain = if self.form.format.is_integer() || self.form.scale_tile.is_some() { self.widened() } else { self };
        MatrixStack {
            form: MatrixForm { rows: plain.form.rows * plain.form.columns / columns, columns, ..plain.form },
            ..plain
        }
    }

    /// Deinterleaves: keeps row `turn` of every `turns` rows.
    pub fn alternate_rows(self, turn: usize, turns: usize) -> MatrixStack {
        let form = MatrixForm { rows: self.form.rows / turns, ..self.form };
        match self.form.scale_tile {
            _ if turns == 1 => self,
            Some(_) => self.widened().alternate_rows(turn, turns),
            None => self.rewritten(form, move |matrix, out| {
                let rows = matrix.bytes().chunks_exact(matrix.row_bytes()).skip(turn).step_by(turns);
                out.chunks_exact_mut(matrix.row_bytes()).zip(rows).for_each(|(out, row)| out.copy_from_slice(row));
            }),
        }
    }

    /// Each matrix transposed. Blocks run along rows, so a format that has them is widened.
    pub fn transposed(self) -> MatrixStack {
        let MatrixForm { format, rows, columns, scale_tile } = self.form;
        let form = MatrixForm { format, rows: columns, columns: rows, scale_tile: scale_tile.map(|[a, b]| [b, a]) };
        if format.is_integer() || form.scale_tile.is_some_and(|tile| !Weight::takes_scales(format, rows, tile)) {
            return self.widened().transposed();
        }
        self.rewritten(form, move |matrix, out| {
            let (values, scales) = out.split_at_mut(form.bytes());
            match format.block_bytes() {
                1 => transpose::<1>(matrix.bytes(), columns, values),
                2 => transpose::<2>(matrix.bytes(), columns, values),
                _ => transpose::<4>(matrix.bytes(), columns, values),
            }
            let (Some([_, down]), Some([tile_rows, _])) = (form.tiles(), scale_tile) else { return };
            for (index, scale) in scales.as_chunks_mut().0.iter_mut().enumerate() {
                *scale = matrix.tile_scale(index % down * tile_rows, index / down).to_le_bytes();
            }
        })
    }
}

fn transpose<const BYTES: usize>(from: &[u8], columns: usize, to: &mut [u8]) {
    // Few enough rows that a cache line of each stays loaded while its columns are copied.
    const BAND: usize = 64;
    let from = from.as_chunks::<BYTES>().0;
    let to = to.as_chunks_mut::<BYTES>().0;
    let rows = from.len() / columns;
    for (band, first) in from.chunks(BAND * columns).zip((0..).step_by(BAND)) {
        for (column, out) in to.chunks_exact_mut(rows).enumerate() {
            out[first..].iter_mut().zip(band[column..].iter().step_by(columns)).for_each(|(out, value)| *out = *value);
        }
    }
}
