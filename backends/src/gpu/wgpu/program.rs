//! Commands with their pipelines and bind groups, from which a command buffer is quick to make.

use std::collections::{HashMap, hash_map::Entry};

use offload_kernels::gpu::{
    Slice,
    wgsl::{self, Launch, READ_AHEAD},
};

use super::{
    context::{Context, unknown},
    mapped::Mapped,
};
use crate::{
    BackendError,
    gpu::{Command, Staging},
};

/// Each shader that has been needed so far, by [`Launch::key`].
#[derive(Default)]
pub(super) struct Pipelines(HashMap<String, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>);

impl Pipelines {
    fn dispatch(&mut self, context: &Context, launch: Launch) -> Result<Dispatch, BackendError> {
        let (pipeline, layout) = match self.0.entry(launch.key()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let what = format!("compile the {} kernel", launch.name());
                place.insert(context.attempt(&what, || Ok(compile(&context.device, &launch)))?)
            }
        };
        let slices = launch.bindings().iter().map(|binding| binding.slice);
        let buffers = slices.clone().map(|slice| context.buffer(slice)).collect::<Result<Vec<_>, _>>()?;
        let entry = |(binding, (slice, buffer)): (u32, (Slice, _))| {
            let size = wgpu::BufferSize::new((slice.bytes + READ_AHEAD) as u64);
            let resource =
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: slice.offset as u64, size });
            wgpu::BindGroupEntry { binding, resource }
        };
        let entries: Vec<_> = (0..).zip(slices.zip(&buffers)).map(entry).collect();
        let descriptor = wgpu::BindGroupDescriptor { label: Some(launch.name()), layout, entries: &entries };
        let bindings = context.device.create_bind_group(&descriptor);
        Ok(Dispatch { pipeline: pipeline.clone(), bindings, arguments: launch.arguments().into(), grid: launch.grid() })
    }
}

fn compile(device: &wgpu::Device, launch: &Launch) -> (wgpu::ComputePipeline, wgpu::BindGroupLayout) {
    let label = Some(launch.name());
    let entry = |(binding, bound): (u32, &wgsl::Binding)| {
        let ty = wgpu::BufferBindingType::Storage { read_only: bound.read_only };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    };
    let entries: Vec<_> = (0..).zip(launch.bindings()).map(entry).collect();
    let bindings = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&bindings)],
        immediate_size: launch.arguments().len() as u32,
    });
    let shader = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(launch.source().into()) };
    // SAFETY: the shaders are our own. Their loops end and their divisors are positive, and by the kernels' contract
    // they stay within their bindings. The checks would keep drivers from unrolling them.
    let module = unsafe { device.create_shader_module_trusted(shader, wgpu::ShaderRuntimeChecks::unchecked()) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    (pipeline, bindings)
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    arguments: Box<[u8]>,
    grid: [u32; 2],
}

/// A buffer, and an offset into it.
type Place = (wgpu::Buffer, usize);

enum Step {
    Pass(Vec<Dispatch>),
    Copy { from: Place, to: Place, bytes: usize },
}

/// The steps of each submission, of which there is at least one.
pub(super) struct Program(Vec<Vec<Step>>);

impl Program {
    pub fn new(
        context: &Context,
        pipelines: &mut Pipelines,
        staging: &[Mapped],
        commands: &[Command],
    ) -> Result<Program, BackendError> {
        let on_device = |slice: Slice| Ok::<_, BackendError>((context.buffer(slice)?, slice.offset));
        let on_host = |name: Staging, offset: usize| {
            staging.get(name.0).map(|mapped| (mapped.buffer.clone(), offset)).ok_or_else(|| unknown(name))
        };
        context.attempt("bind a kernel's buffers", || {
            let (mut parts, mut steps) = (Vec::new(), Vec::new());
            for command in commands {
                match *command {
                    Command::Run(ref kernel) => {
                        for launch in wgsl::launches(kernel) {
                            let is_long = launch.is_long();
                            let dispatch = pipelines.dispatch(context, launch)?;
                            match steps.last_mut() {
                                Some(Step::Pass(pass)) => pass.push(dispatch),
                                _ => steps.push(Step::Pass(vec![dispatch])),
                            }
                            if is_long {
                                parts.push(std::mem::take(&mut steps));
                            }
                        }
                    }
                    Command::Receive { from, offset, to } => {
                        steps.push(Step::Copy { from: on_host(from, offset)?, to: on_device(to)?, bytes: to.bytes });
                    }
                    Command::Send { from, to, offset } => {
                        steps.push(Step::Copy { from: on_device(from)?, to: on_host(to, offset)?, bytes: from.bytes });
                    }
                }
            }
            parts.push(steps);
            Ok(Program(parts))
        })
    }

    /// Command buffers that run the program once, each in a submission of its own.
    pub fn encode(&self, context: &Context) -> Result<Vec<wgpu::CommandBuffer>, BackendError> {
        self.0.iter().map(|steps| Program::encode_steps(steps, context)).collect()
    }

    fn encode_steps(steps: &[Step], context: &Context) -> Result<wgpu::CommandBuffer, BackendError> {
        context.encode(|encoder| {
            for step in steps {
                match step {
                    Step::Pass(dispatches) => {
                        let mut pass = encoder.begin_compute_pass(&Default::default());
                        for Dispatch { pipeline, bindings, arguments, grid: [x, y] } in dispatches {
                            pass.set_pipeline(pipeline);
                            pass.set_bind_group(0, bindings, &[]);
                            pass.set_immediates(0, arguments);
                            pass.dispatch_workgroups(*x, *y, 1);
                        }
                    }
                    Step::Copy { from, to, bytes } => {
                        encoder.copy_buffer_to_buffer(&from.0, from.1 as u64, &to.0, to.1 as u64, *bytes as u64);
                    }
                }
            }
            // This barrier shows the host what was sent.
            let sent = steps.iter().filter_map(|step| match step {
                Step::Copy { to: (buffer, _), .. } if buffer.usage().contains(wgpu::BufferUsages::MAP_READ) => {
                    Some(wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ })
                }
                _ => None,
            });
            encoder.transition_resources(sent, std::iter::empty());
        })
    }
}
