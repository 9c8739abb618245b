//! Tracks the served models: which are loaded, which requests use them, and which wait for one.

mod loader;
pub mod swapper;

use std::{
    collections::VecDeque,
    ops::Deref,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use tokio::sync::oneshot;

pub use self::loader::{LoadedModel, ModelLoader, ServedModel};
use super::{Failure, stats::ModelStats};

/// A client may leave these out of a name.
const ENDINGS: [&str; 3] = [".gguf", ".offload", ":latest"];

/// The names and states of the served models, shared by all threads.
pub struct ModelRegistry {
    /// A model is known by its index here.
    pub names: Vec<String>,
    state: Mutex<RegistryState>,
    has_changed: Condvar,
}

/// The part of a [`ModelRegistry`] that is behind its lock.
struct RegistryState {
    slots: Vec<ModelSlot>,
    /// Requests for models that are not loaded, or are leaving, in the order of their arrival.
    waiters: VecDeque<WaitingRequest>,
    is_closed: bool,
}

/// The state of one served model.
#[derive(Default)]
struct ModelSlot {
    loaded: Option<Arc<LoadedModel>>,
    leases: usize,
    /// Whether it takes no more requests, and will be unloaded.
    is_unloading: bool,
    last_used: Option<Instant>,
    stats: ModelStats,
}

/// A request that waits for its model to be loaded.
struct WaitingRequest {
    model: usize,
    grant: oneshot::Sender<Result<ModelLease, Failure>>,
}

/// Keeps a model loaded, until it is dropped.
pub struct ModelLease {
    pub model: usize,
    loaded: Arc<LoadedModel>,
    models: Arc<ModelRegistry>,
}

impl Deref for ModelLease {
    type Target = LoadedModel;

    fn deref(&self) -> &LoadedModel {
        &self.loaded
    }
}

impl Drop for ModelLease {
    fn drop(&mut self) {
        let slot = &mut self.models.state().slots[self.model];
        slot.leases -= 1;
        slot.last_used = Some(Instant::now());
        if slot.is_unloading {
            self.models.has_changed.notify_all();
        }
    }
}

/// A snapshot of a model's state, for `/timings` and `/metrics`.
pub struct ModelStatus {
    pub loaded: Option<Arc<LoadedModel>>,
    /// Its waiting requests include those that wait for it to be loaded.
    pub stats: ModelStats,
}

fn bare(name: &str) -> &str {
    ENDINGS.into_iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

impl ModelRegistry {
    pub fn new(names: Vec<String>) -> Self {
        let slots = names.iter().map(|_| ModelSlot::default()).collect();
        let state = RegistryState { slots, waiters: VecDeque::new(), is_closed: false };
        ModelRegistry { names, state: Mutex::new(state), has_changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, RegistryState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The model that a request names. A server with one model takes any name.
    pub fn find(&self, name: Option<&str>) -> Result<usize, Failure> {
        if self.names.len() == 1 {
            return Ok(0);
        }
        let listed = || self.names.join(", ");
        let name = name.ok_or_else(|| Failure::of_field("model", &format!("must name one of {}", listed())))?;
        if let Some(exact) = self.names.iter().position(|own| own == name) {
            return Ok(exact);
        }
        let is_similar = |&model: &usize| bare(&self.names[model]).eq_ignore_ascii_case(bare(name));
        match Vec::from_iter((0..self.names.len()).filter(is_similar))[..] {
            [only] => Ok(only),
            _ => Err(Failure::unknown_model(&listed())),
        }
    }

    /// The loaded model that was used last, or else the first.
    pub fn latest(&self) -> usize {
        let state = self.state();
        let recency = |slot: &ModelSlot| (slot.loaded.is_some(), slot.last_used);
        (0..self.names.len()).rev().max_by_key(|&model| recency(&state.slots[model])).unwrap_or(0)
    }

    pub fn status(&self, model: usize) -> ModelStatus {
        let state = self.state();
        let ModelSlot { loaded, stats, .. } = &state.slots[model];
        let waiters = state.waiters.iter().filter(|waiter| waiter.model == model && !waiter.grant.is_closed());
        ModelStatus {
            loaded: loaded.clone(),
            stats: ModelStats { waiting: stats.waiting + waiters.count(), ..stats.clone() },
        }
    }

    pub fn update_stats(&self, model: usize, update: impl FnOnce(&mut ModelStats)) {
        update(&mut self.state().slots[model].stats);
    }

    /// Waits until the model is loaded.
    pub async fn lease(self: &Arc<Self>, model: usize) -> Result<ModelLease, Failure> {
        let (grant, granted) = oneshot::channel();
        {
            let mut state = self.state();
            if let Some(lease) = self.lease_now(&mut state, model) {
                return Ok(lease);
            }
            state.waiters.retain(|waiter| !waiter.grant.is_closed());
            state.waiters.push_back(WaitingRequest { model, grant });
            self.has_changed.notify_all();
        }
        granted.await.unwrap_or_else(|_| Err(Failure::unavailable()))
    }

    fn lease_now(self: &Arc<Self>, state: &mut RegistryState, model: usize) -> Option<ModelLease> {
        let slot = &mut state.slots[model];
        let loaded = slot.loaded.clone().filter(|_| !slot.is_unloading)?;
        slot.leases += 1;
        slot.last_used = Some(Instant::now());
        Some(ModelLease { model, loaded, models: Arc::clone(self) })
    }

    /// Has the next request for a model load it anew.
    pub fn mark_failed(&self, model: usize) {
        self.state().slots[model].is_unloading = true;
    }

    /// Ends the swapper's thread.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.has_changed.notify_all();
    }
}
