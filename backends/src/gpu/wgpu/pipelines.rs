//! Compiles each shader once, and binds it to a launch's buffers.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
};

use offload_kernels::gpu::wgsl::{self, Launch, READ_AHEAD};

use super::context::WgpuContext;
use crate::BackendError;

/// A compiled shader.
struct Pipeline {
    compiled: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// Each shader that has been needed so far, by [`Launch::key`].
#[derive(Default)]
pub(super) struct Pipelines(HashMap<String, Pipeline>);

/// A compiled shader with its buffers and arguments.
pub(super) struct BoundShader {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    arguments: Box<[u8]>,
}

impl Pipelines {
    /// `buffers` holds the buffer of each of the launch's bindings.
    pub fn bind(
        &mut self,
        context: &WgpuContext,
        launch: &Launch,
        buffers: &[wgpu::Buffer],
    ) -> Result<BoundShader, BackendError> {
        let Pipeline { compiled, layout } = match self.0.entry(launch.key()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let what = format!("compile the {} kernel", launch.name());
                place.insert(context.catching_errors(&what, || Ok(compile(&context.device, launch)))?)
            }
        };
        let mut entries = Vec::with_capacity(buffers.len());
        for (binding, buffer) in launch.bindings().iter().zip(buffers) {
            let offset = binding.slice.offset as u64;
            let size = wgpu::BufferSize::new((binding.slice.bytes + READ_AHEAD) as u64);
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
            entries.push(wgpu::BindGroupEntry { binding: entries.len() as u32, resource });
        }
        let descriptor = wgpu::BindGroupDescriptor { label: Some(launch.name()), layout, entries: &entries };
        let bindings = context.device.create_bind_group(&descriptor);
        Ok(BoundShader { pipeline: compiled.clone(), bindings, arguments: launch.arguments().into() })
    }
}

impl BoundShader {
    /// Dispatches a run of the launch's workgroups.
    pub fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, workgroups: Range<usize>) {
        let (range, [x, y]) = wgsl::dispatch_of(workgroups);
        let mut arguments = [0; wgsl::MAX_ARGUMENT_BYTES];
        let arguments = &mut arguments[..self.arguments.len()];
        arguments.copy_from_slice(&self.arguments);
        arguments[..size_of_val(&range)].copy_from_slice(bytemuck::cast_slice(&range));
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.set_immediates(0, arguments);
        pass.dispatch_workgroups(x, y, 1);
    }
}

fn compile(device: &wgpu::Device, launch: &Launch) -> Pipeline {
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
    Pipeline { compiled: pipeline, layout: bindings }
}
