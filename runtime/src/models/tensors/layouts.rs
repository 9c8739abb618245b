//! Reads a requested tensor out of each stored [`TensorLayout`]: unfusing, stacking, transposing or repacking it.

use super::*;

impl TensorBinder<'_> {
    pub(super) fn read_candidate(
        &mut self,
        candidate: &StoredCandidate,
        request: &TensorRequest<'_>,
    ) -> Result<MatrixStack> {
        let &StoredCandidate { ref name, layout, ref parts, part } = candidate;
        let &TensorRequest { matrices, outputs, inputs, .. } = request;
        let first: usize = parts[..part].iter().sum();
        let all: usize = parts.iter().sum();
        // Without files, one expert stands for all.
        let apart = if self.stored.is_some() { matrices } else { 1 };
        let is_quantized = !request.flat && matches!(request.role, Role::Attention | Role::Ffn | Role::Expert);
        let settings = self.settings;
        let has_plain_shape = self.has_shape(name, &[matrices, all, inputs]);
        let is_fp4 = request.role == Role::Expert && self.is_fp4(&name.replace("{expert}", "0"));
        let mut read = |name: &str, shape: [usize; 3]| match layout {
            TensorLayout::TableShards => self.read_shard(name, shape),
            _ => self.read(name, shape, is_quantized),
        };
        Ok(match layout {
            TensorLayout::Plain if parts.len() == 1 => read(name, [matrices, outputs, inputs])?,
            TensorLayout::Plain => read(name, [matrices, all, inputs])?.cut(vec![first], parts[part]),
            TensorLayout::PerExpert if is_fp4 => self.read_fp4(name, [apart, outputs, inputs])?,
            TensorLayout::PerExpert | TensorLayout::TableShards => {
                let names: Vec<_> = (0..apart).map(|index| name.replace("{expert}", &index.to_string())).collect();
                let stacks = names.iter().map(|name| read(name, [1, outputs, inputs])).collect::<Result<Vec<_>>>()?;
                let form = stacks[0].form;
                if let Some(odd) = stacks.iter().position(|stack| stack.form != form) {
                    let (first, odd) = (&names[0], &names[odd]);
                    return Err(Problem::Unsupported(format!("storing `{first}` and `{odd}` in two formats")));
                }
                let locations = stacks.into_iter().map(|stack| stack.location).collect();
                MatrixStack { form, location: Location::arranged(locations, |all| all.concat()) }
            }
            TensorLayout::Flattened => self.read_flattened(name, [outputs, inputs])?,
            TensorLayout::Joined if has_plain_shape => read(name, [matrices, outputs, inputs])?,
            TensorLayout::Joined => {
                let starts = (0..matrices).map(|index| index * outputs).collect();
                read(name, [1, matrices * outputs, inputs])?.cut(starts, outputs)
            }
            TensorLayout::LatentHeads => {
                let is_keys = part == 0;
                let whole = read(name, [1, matrices * all, if is_keys { outputs } else { inputs }])?;
                let heads = whole.cut((0..matrices).map(|head| head * all + first).collect(), parts[part]);
                if is_keys { heads.transposed() } else { heads }
            }
            TensorLayout::Grouped(count) => {
                let groups: usize = settings.require(count)?;
                let starts = (0..groups).map(|group| (group * all + first) / groups).collect();
                read(name, [1, all, inputs])?.gathered(starts, parts[part] / groups)
            }
            TensorLayout::Fp8Shards => self.read_sharded(name, parts, part, inputs)?,
            TensorLayout::MaybeTransposed if has_plain_shape => {
                read(name, [matrices, all, inputs])?.cut(vec![first], parts[part])
            }
            TensorLayout::MaybeTransposed => {
                read(name, [matrices, inputs, all])?.transposed().gathered(vec![first], parts[part])
            }
            TensorLayout::Mapped(function) => read(name, [1, 1, outputs])?.mapped(function),
            TensorLayout::Interleaved => {
                let [rows, columns] = if inputs > 1 { [outputs, inputs] } else { [1, outputs] };
                read(name, [1, rows, parts.len() * columns])?.reshaped(1).alternate_rows(part, parts.len())
            }
            TensorLayout::Transposed => {
                read(name, [matrices, inputs, all])?.transposed().alternate_rows(part, parts.len())
            }
            TensorLayout::ExpertNumbers => {
                self.read_expert_numbers(name, [outputs, inputs], settings.require("num_local_experts")?)?
            }
            TensorLayout::Mxfp4Blocks => self.read_packed(name, [matrices, all, inputs], [part, parts.len()])?,
        })
    }
}
