//! Reads FP8 matrices that were quantized shard by shard, for tensor parallelism.

use super::*;

/// No setting states the count. Where that of the KV heads does not fit the scales, these are tried, as in llama.cpp.
const SHARD_COUNTS: [usize; 2] = [8, 4];

impl TensorBinder<'_> {
    /// One of the matrices that `name` fuses, whose outputs are `parts`.
    pub(super) fn read_sharded(
        &mut self,
        name: &str,
        parts: &[usize],
        part: usize,
        columns: usize,
    ) -> Result<MatrixStack> {
        let first: usize = parts[..part].iter().sum();
        let all: usize = parts.iter().sum();
        let scales_name = format!("{name}_scale_inv");
        let tile @ [tile_rows, tile_columns] = self.storage.tile([all, columns]);
        let scale_rows = |count: usize| count * (all / count).div_ceil(tile_rows);
        // The published models have a shard for each of their fewest KV heads.
        let likeliest: Option<usize> = self.settings.nonzero("num_key_value_heads")?;
        let stored_rows = match self.stored {
            Some(stored) => stored.get(&scales_name).and_then(|scales| scales.shape.first().copied()),
            None if self.storage.is_fp8(name) => likeliest.map(scale_rows),
            None => None,
        };
        let is_sharded = |&rows: &usize| parts.len() > 1 || rows != scale_rows(1);
        let Some(stored_rows) = stored_rows.filter(is_sharded) else {
            return Ok(self.read(name, [1, all, columns], true)?.cut(vec![first], parts[part]));
        };
        let fits =
            |&count: &usize| parts.iter().all(|rows| rows.is_multiple_of(count)) && scale_rows(count) == stored_rows;
        let codes = self.find(name, &[all, columns])?;
        let is_fp8 = codes.is_none_or(|codes| codes.format == Ok(Format::F8_E4M3));
        let is_tiled = is_fp8 && Weight::takes_scales(Format::F8_E4M3, columns, tile);
        let Some(count) = likeliest.into_iter().chain(SHARD_COUNTS).find(fits).filter(|_| is_tiled) else {
            return Err(Problem::Unsupported(format!("storing `{name}` other than as 4 or 8 shards of FP8 tiles")));
        };

        // A part may start or end within a tile, so tiles are cut into runs of rows that all such edges respect.
        let own = first / count..(first + parts[part]) / count;
        let divides = |run: &usize| [tile_rows, own.start, own.end].iter().all(|row| row.is_multiple_of(*run));
        let run = (1..=tile_rows.min(own.len())).rev().find(divides).unwrap_or(1);
        let form =
            MatrixForm { format: Format::F8_E4M3, rows: parts[part], columns, scale_tile: Some([run, tile_columns]) };
        let Some(codes) = codes else { return Ok(MatrixStack { form, location: Location::Stored(Vec::new()) }) };
        let across = columns.div_ceil(tile_columns);
        let scales = self.read(&scales_name, [1, stored_rows, across], false)?.widened();
        let gather = move |from: Vec<Vec<Extent>>| {
            let [codes, scales] = [&from[0][0], &from[1][0]].map(|extent| &extent.file.bytes()[extent.offset..]);
            stack::write(form, &from[0], |_, out| {
                let (out_codes, out_scales) = out.split_at_mut(form.rows * columns);
                let outs = out_codes.chunks_mut(run * columns).zip(out_scales.chunks_mut(4 * across));
                let runs = (0..count).flat_map(|shard| own.clone().step_by(run).map(move |row| (shard, row)));
                for ((out_codes, out_scales), (shard, row)) in outs.zip(runs) {
                    let scale_row = shard * stored_rows / count + row / tile_rows;
                    out_codes.copy_from_slice(&codes[(shard * all / count + row) * columns..][..run * columns]);
                    out_scales.copy_from_slice(&scales[4 * scale_row * across..][..4 * across]);
                }
            })
        };
        let codes = Location::Stored(vec![Extent::new(&codes.start.file, codes.start.offset)]);
        Ok(MatrixStack { form, location: Location::made_from(vec![codes, scales.location], gather) })
    }
}
