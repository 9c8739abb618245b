//! Loads models on demand, and evicts the least recently used to make room.
//!
//! A model that is to be unloaded takes no new requests, so the one that waits for its memory cannot starve.

use std::{
    mem,
    sync::{Arc, MutexGuard, PoisonError, mpsc},
    time::Instant,
};

use anyhow::Result;
use axum::http::StatusCode;

use super::{ModelLoader, ModelRegistry, ModelSlot, RegistryState, WaitingRequest};
use crate::{
    output,
    server::{Failure, worker::WorkerCommand},
};

/// Loads and unloads models, one at a time, on a thread of its own.
pub struct ModelSwapper<'a> {
    pub models: &'a Arc<ModelRegistry>,
    pub loader: &'a ModelLoader<'a>,
    pub commands: mpsc::Sender<WorkerCommand>,
}

impl ModelSwapper<'_> {
    /// Works until the models are closed.
    pub fn work(self) {
        loop {
            let mut state = self.wait_until(|state| state.is_closed || !state.waiters.is_empty());
            if state.is_closed {
                return;
            }
            state.waiters.retain(|waiter| !waiter.grant.is_closed());
            let Some(model) = state.waiters.front().map(|waiter| waiter.model) else { continue };
            drop(state);
            let (name, start) = (&self.models.names[model], Instant::now());
            let outcome = self.load(model).map_err(|error| {
                Failure::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{name} cannot be loaded: {error}"))
            });
            if let Ok(context) = outcome {
                let seconds = start.elapsed().as_secs_f64();
                output::tell(format_args!("loaded {name} in {seconds:.1} s, with a context of {context} tokens"));
            }
            self.grant(model, outcome.err());
        }
    }

    fn wait_until(&self, condition: impl Fn(&RegistryState) -> bool) -> MutexGuard<'_, RegistryState> {
        let waited = self.models.has_changed.wait_while(self.models.state(), |state| !condition(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads a model, after evicting others if need be. Returns its context.
    pub fn load(&self, model: usize) -> Result<usize> {
        // It is still there if its device has failed.
        self.unload(model);
        let opened = self.loader.open(model)?;
        while let Some(other) = self.next_to_evict(&opened.bytes) {
            self.unload(other);
        }
        let (generator, loaded) = self.loader.load(opened)?;
        let context = loaded.context;
        let _ = self.commands.send(WorkerCommand::Add(model, Box::new(generator)));
        let slot = &mut self.models.state().slots[model];
        slot.loaded = Some(Arc::new(loaded));
        slot.stats.loads += 1;
        Ok(context)
    }

    /// The model to evict, unless so many bytes fit already: an idle one first, and the least recently used.
    fn next_to_evict(&self, bytes: &[u64]) -> Option<usize> {
        let state = self.models.state();
        let taken = state.slots.iter().filter_map(|slot| Some(&slot.loaded.as_ref()?.bytes[..]));
        if self.loader.fit(taken.chain([bytes])) {
            return None;
        }
        let priority = |slot: &ModelSlot| (!slot.is_unloading, slot.leases > 0, slot.last_used);
        let loaded = state.slots.iter().enumerate().filter(|(_, slot)| slot.loaded.is_some());
        loaded.min_by_key(|(_, slot)| priority(slot)).map(|(model, _)| model)
    }

    /// Waits for the model's requests to end, and frees its memory.
    fn unload(&self, model: usize) {
        self.models.state().slots[model].is_unloading = true;
        let loaded = {
            let slot = &mut self.wait_until(|state| state.slots[model].leases == 0).slots[model];
            slot.is_unloading = false;
            slot.loaded.take()
        };
        if loaded.is_some() {
            let (back, generator) = mpsc::channel();
            let _ = self.commands.send(WorkerCommand::Remove(model, back));
            drop(generator.recv());
            output::tell(format_args!("unloaded {}", self.models.names[model]));
        }
    }

    /// Gives each request that waits for a model its lease, or else the failure.
    fn grant(&self, model: usize, failure: Option<Failure>) {
        let mut state = self.models.state();
        let (served, others) = mem::take(&mut state.waiters).into_iter().partition(|waiter| waiter.model == model);
        state.waiters = others;
        drop(state);
        for WaitingRequest { grant, .. } in served {
            let lease = self.models.lease_now(&mut self.models.state(), model);
            let _ = grant.send(lease.ok_or_else(|| failure.clone().unwrap_or_else(Failure::unavailable)));
        }
    }
}
