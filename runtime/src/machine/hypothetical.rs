//! Applies device options to hardware that is only planned for: presets, saved profiles, and cards that the user lacks.

use offload_placement::{Accelerator, DeviceId, Hardware, NpuShape, Tier};

use super::{DeviceOptions, GpuChoice, MachineError, NpuChoice};

impl DeviceOptions {
    /// A preset or a profile with these budgets, and without the devices that are off.
    ///
    /// If it has any card, it gets one for each name or budget. Those beyond its own are like its last.
    pub fn apply_to(&self, other: &Hardware) -> Result<Hardware, MachineError> {
        let mut hardware = other.filtered(|_| false);
        if let Some(ram) = self.ram {
            hardware.memory_mut(DeviceId::HOST).budget_bytes = ram;
        }
        for card in self.cards_of(other)? {
            hardware.attach(card);
        }
        for id in other.of_tier(Tier::Npu).filter(|_| self.npu != NpuChoice::Off) {
            let mut npu = other.accelerator(id);
            npu.device.required = self.npu != NpuChoice::Auto;
            npu.memory.budget_bytes = self.npu_memory.or(self.ram).unwrap_or(npu.memory.budget_bytes);
            if let Some(domain_bytes) = self.npu_domain {
                npu.memory.max_buffer_bytes = domain_bytes.min(NpuShape::DOMAIN_BYTES);
            }
            hardware.attach(npu);
        }
        Ok(hardware)
    }

    fn cards_of(&self, other: &Hardware) -> Result<Vec<Accelerator>, MachineError> {
        let named = self.named_gpus()?;
        let own: Vec<DeviceId> = other.of_tier(Tier::Gpu).collect();
        let Some(&last) = own.last() else { return Ok(Vec::new()) };
        let card = |position: usize| {
            // A profile of a real machine knows its cards by the names that `offload devices` gave them.
            let suffix = named.get(position).map(|gpu| format!("({gpu})"));
            let by_name = suffix.and_then(|suffix| own.iter().find(|&&id| other[id].name.ends_with(&suffix)));
            let mut card = other.accelerator(*by_name.or(own.get(position)).unwrap_or(&last));
            card.device.required = !named.is_empty();
            card.memory.budget_bytes = self.vram_of(position).unwrap_or(card.memory.budget_bytes);
            card
        };
        Ok((0..self.gpu_count().unwrap_or(own.len())).map(card).collect())
    }

    /// How many GPUs these options ask for, if they say.
    fn gpu_count(&self) -> Option<usize> {
        match self.gpu {
            _ if !self.gpus.is_empty() => Some(self.gpus.len()),
            GpuChoice::Off => Some(0),
            GpuChoice::Cuda | GpuChoice::Wgpu => Some(1),
            GpuChoice::Auto => Some(self.vram_each.len()).filter(|&budgets| budgets > 0),
        }
    }

    /// Adds an estimated card for each budget of VRAM that has none. A plan then shows what those would bring.
    pub fn with_estimated_cards(&self, mut hardware: Hardware) -> Hardware {
        let missing = hardware.of_tier(Tier::Gpu).count()..self.gpu_count().unwrap_or(1);
        // In a list, a budget of 0 keeps its place, so that the other cards keep their numbers.
        let is_card = |&bytes: &u64| bytes > 0 || self.vram_each.len() > 1;
        for budget_bytes in missing.filter_map(|position| self.vram_of(position)).filter(is_card) {
            hardware.attach(Accelerator::estimated_card(budget_bytes));
        }
        hardware
    }
}
