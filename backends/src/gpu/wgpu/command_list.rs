//! A list of commands with their pipelines and bind groups, from which command buffers are quickly encoded.

use offload_kernels::gpu::{Slice, wgsl};

use super::{
    context::{WgpuContext, unknown_handle},
    mapped::MappedBuffer,
    pipelines::{BoundShader, Pipelines},
    queue::{EncodedSubmission, Queue},
    time_slices::{self, COPY_UNIT_BYTES, CommandPart, DivisibleWork},
};
use crate::{
    BackendError,
    gpu::{GpuCommand, Speeds, Staging},
};

/// A buffer, and an offset into it.
type BufferOffset = (wgpu::Buffer, usize);

/// A command as wgpu takes it.
enum BoundCommand {
    Dispatch(BoundShader),
    Copy { from: BufferOffset, to: BufferOffset, bytes: usize },
}

/// Bound commands in order, each with its predicted work.
pub(super) struct CommandList(Vec<(BoundCommand, DivisibleWork)>);

impl CommandList {
    pub fn bind(
        context: &WgpuContext,
        pipelines: &mut Pipelines,
        staging: &[MappedBuffer],
        commands: &[GpuCommand],
    ) -> Result<CommandList, BackendError> {
        let on_device = |slice: Slice| Ok::<_, BackendError>((context.buffer(slice)?, slice.offset));
        let on_host = |name: Staging, offset: usize| {
            staging.get(name.0).map(|mapped| (mapped.buffer.clone(), offset)).ok_or_else(|| unknown_handle(name))
        };
        let copy = |from, to, bytes| (BoundCommand::Copy { from, to, bytes }, DivisibleWork::Copy { bytes });
        context.catching_errors("bind a kernel's buffers", || {
            let mut bound = Vec::new();
            for command in commands {
                match *command {
                    GpuCommand::Run(ref kernel) => {
                        for launch in wgsl::launches(kernel) {
                            let buffers = launch.bindings().iter().map(|binding| context.buffer(binding.slice));
                            let shader = pipelines.bind(context, &launch, &buffers.collect::<Result<Vec<_>, _>>()?)?;
                            let (workgroups, cost) = (launch.workgroups(), launch.workgroup_cost());
                            bound.push((BoundCommand::Dispatch(shader), DivisibleWork::Dispatch { workgroups, cost }));
                        }
                    }
                    GpuCommand::Receive { from, offset, to } => {
                        bound.push(copy(on_host(from, offset)?, on_device(to)?, to.bytes));
                    }
                    GpuCommand::Send { from, to, offset } => {
                        bound.push(copy(on_device(from)?, on_host(to, offset)?, from.bytes));
                    }
                }
            }
            Ok(CommandList(bound))
        })
    }

    /// The submissions that run the list once, if no row sees more than `depth` positions.
    pub fn submissions(&self, speeds: &Speeds, depth: usize) -> Vec<Vec<CommandPart>> {
        time_slices::cut(self.0.iter().map(|(_, work)| *work), speeds, depth)
    }

    /// Encodes one of the [`CommandList::submissions`].
    pub fn encode(&self, queue: &Queue, parts: &[CommandPart]) -> Result<EncodedSubmission, BackendError> {
        let is_dispatch = |part: &CommandPart| matches!(self.0[part.command].0, BoundCommand::Dispatch(_));
        queue.encode(|encoder| {
            for alike in parts.chunk_by(|a, b| is_dispatch(a) && is_dispatch(b)) {
                match &self.0[alike[0].command].0 {
                    BoundCommand::Dispatch(_) => encoder.compute_pass(|pass| self.dispatch(pass, alike)),
                    BoundCommand::Copy { from, to, bytes } => {
                        let start = alike[0].units.start * COPY_UNIT_BYTES;
                        let end = (alike[0].units.end * COPY_UNIT_BYTES).min(*bytes);
                        encoder.copy((&from.0, from.1 + start), (&to.0, to.1 + start), end - start);
                    }
                }
            }
        })
    }

    fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, parts: &[CommandPart]) {
        for part in parts {
            if let BoundCommand::Dispatch(shader) = &self.0[part.command].0 {
                shader.dispatch(pass, part.units.clone());
            }
        }
    }
}
