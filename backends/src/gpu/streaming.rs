//! Streams a prompt's busiest missing experts to the GPU, in waves, while the host runs the others.

use std::mem::take;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use offload_kernels::{
    Choice,
    gpu::{ABSENT, Slice},
};
use offload_placement::{DeviceId, ExpertCache, Gated, Node, Op, Plan, Region, TensorId};

use super::{
    Submission,
    compiler::{Compiler, Shape},
    counters::Counted,
    expert_cache::{CachedExperts, real_experts},
    routing::expert_bytes,
    storage::Storage,
    uploads::{Upload, Uploads},
};
use crate::BackendError;

/// What streaming works with during one segment.
pub(super) struct Streaming<'a> {
    pub plan: &'a Plan,
    pub storage: &'a Storage,
    pub card: &'a mut Counted,
    pub cache: &'a CachedExperts,
    pub uploads: &'a mut Uploads,
    /// The experts that this frame's last claim took beyond the cache.
    pub claimed: &'a mut Vec<usize>,
}

impl Streaming<'_> {
    /// Compiles the segment's nodes, and runs them as far as streaming needs. Returns the bytes streamed.
    pub fn nodes(&mut self, compiler: &mut Compiler<'_>, shape: Shape) -> Result<u64, BackendError> {
        let (plan, segment) = (self.plan, &self.plan.schedule().segments[shape.segment]);
        let (mut start, mut bytes) = (0, 0);
        for (index, &id) in segment.nodes.iter().enumerate() {
            let node = &plan.program()[id];
            let (Op::Claim(gated) | Op::Experts(gated)) = node.op else { continue };
            let cached = plan.expert_cache(segment.device).slots_of(gated).is_some();
            if !cached || compiler.rows(node.outputs[0]) == 0 {
                continue;
            }
            compiler.nodes(&segment.nodes[start..index]);
            start = index + 1;
            if matches!(node.op, Op::Claim(_)) {
                self.claim(compiler, node, gated, segment.device, shape.frame)?;
            } else {
                bytes += self.claimed.len() as u64 * expert_bytes(plan.program(), gated);
                self.experts(compiler, node, gated)?;
            }
        }
        compiler.nodes(&segment.nodes[start..]);
        self.card.counters.streamed_bytes.add(bytes as usize);
        Ok(bytes)
    }

    /// No unfinished submission may be receiving the tables before these.
    fn set_tables(&mut self, compiler: &mut Compiler<'_>, tables: &[u32]) -> Result<(), BackendError> {
        self.card.device.write(self.storage.tables[&Region::StreamTables], 0, cast_slice(tables))?;
        compiler.receive_table(Region::StreamTables, 4 * tables.len());
        Ok(())
    }

    fn claim(
        &mut self,
        compiler: &mut Compiler<'_>,
        node: &Node,
        gated: Gated,
        device: DeviceId,
        frame: usize,
    ) -> Result<(), BackendError> {
        let program = self.plan.program();
        compiler.send_choices(node);
        self.card.run(&take(&mut compiler.commands))?;
        let mut choices = vec![Choice::zeroed(); compiler.rows(node.inputs[0]) * program[node.inputs[0]].width / 2];
        let staging = self.storage.ports[frame].routing.expect("a plan with claims has this staging");
        self.card.device.read(staging, 0, cast_slice_mut(&mut choices))?;

        let mut rows = vec![0.0_f64; program[gated.gate].matrices];
        for expert in real_experts(&choices) {
            rows[expert] += 1.0;
        }
        let mut table: Vec<u32> =
            (0..rows.len()).map(|expert| if self.cache.holds(gated, expert) { 0 } else { ABSENT }).collect();
        let mut missing: Vec<usize> =
            (0..rows.len()).filter(|&expert| table[expert] == ABSENT && rows[expert] > 0.0).collect();
        missing.sort_by(|&a, &b| rows[b].total_cmp(&rows[a]));
        let busy: Vec<f64> = missing.iter().map(|&expert| rows[expert]).collect();
        missing.truncate(self.plan.experts_to_stream(gated, device, &busy));
        for &expert in &missing {
            table[expert] = 0;
        }
        *self.claimed = missing;
        self.set_tables(compiler, &table)?;
        compiler.claim(node, self.storage[Region::StreamTables]);
        Ok(())
    }

    /// A wave's buffer, as a stack for each of [`Gated::tensors`].
    fn stacks(&self, gated: Gated, wave: usize, slots: usize) -> Vec<Slice> {
        let (buffer, mut offset) = (self.storage[Region::Wave(wave % ExpertCache::WAVES)], 0);
        let stack = |tensor: TensorId| {
            let bytes = slots * self.plan.program()[tensor].gpu_bytes(self.plan.program()[tensor].rows);
            offset += bytes;
            buffer.part(offset - bytes, bytes)
        };
        gated.tensors().map(stack).collect()
    }

    fn experts(&mut self, compiler: &mut Compiler<'_>, node: &Node, gated: Gated) -> Result<(), BackendError> {
        let (claimed, stride) = (take(self.claimed), self.storage.table_stride);
        let slots = self.plan.expert_cache(self.storage.device).wave_slots(self.plan.program(), gated).max(1);
        let waves: Vec<&[usize]> = claimed.chunks(slots).collect();
        if !waves.is_empty() && !compiler.commands.is_empty() {
            // They may still read the table of the claim.
            self.card.run(&take(&mut compiler.commands))?;
        }
        let mut tables = vec![ABSENT; waves.len() * stride / 4];
        for (table, wave) in tables.chunks_mut(stride / 4).zip(&waves) {
            for (&expert, slot) in wave.iter().zip(0..) {
                table[expert] = slot;
            }
        }
        if !waves.is_empty() {
            self.set_tables(compiler, &tables)?;
        }
        compiler.held_experts(node, gated);

        let mut arriving: Vec<usize> = waves.iter().map(|wave| wave.len()).collect();
        let mut submissions: Vec<Submission> = Vec::new();
        let mut started = 0;
        for wave in 0..waves.len() {
            // The next wave is on its way before this one has arrived, so that the bus never idles.
            while started < waves.len().min(wave + ExpertCache::WAVES - 1) {
                if let Some(earlier) = started.checked_sub(ExpertCache::WAVES) {
                    self.card.device.wait(submissions[earlier])?;
                }
                let stacks = self.stacks(gated, started, slots);
                for (slot, &expert) in waves[started].iter().enumerate() {
                    self.uploads.start(started, Upload::Expert { gated, expert, stacks: stacks.clone(), slot });
                }
                started += 1;
            }
            if wave == 0 {
                self.card.submit(&take(&mut compiler.commands))?;
            }
            while arriving[wave] > 0 {
                arriving[self.uploads.wait()?.expect("some of this wave are on their way")] -= 1;
            }
            let table = self.storage[Region::StreamTables].part(wave * stride, stride);
            compiler.experts(node, gated, &self.stacks(gated, wave, slots), table);
            submissions.push(self.card.submit(&take(&mut compiler.commands))?);
        }
        compiler.mix(node);
        Ok(())
    }
}
