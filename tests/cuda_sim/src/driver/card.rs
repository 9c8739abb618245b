//! The state of one simulated card and its primary context: what it holds, and when its work runs.

use std::time::Instant;

use cudarc::driver::sys::CUresult::{self, *};

use super::memory::{AddressSpace, MemoryKind};
use super::module::{Function, Module};
use super::stream::{Event, EventRecord, Graph, Stream, StreamWork, Timestamp};
use super::{Handles, Result, require, violation};
use crate::{CardCounters, CardFault, CardModel};

/// One simulated card: its context, its counters and the faults that have been injected.
#[derive(Default)]
pub struct CardState {
    pub model: CardModel,
    pub counters: CardCounters,
    pub context: PrimaryContext,
    /// What every call returns once the card is lost.
    lost: Option<CUresult>,
    last_good_call: Option<usize>,
    /// What another program is about to leave free.
    leaving: Option<usize>,
    taken_bytes: usize,
    copies_stall: bool,
    refuses_locks: bool,
    /// Turns with each kernel, so that no order of threads can be relied on.
    backwards: bool,
}

/// All of a card's objects, which are destroyed when its primary context is released.
#[derive(Default)]
pub struct PrimaryContext {
    pub memory: AddressSpace,
    pub streams: Handles<Stream>,
    pub events: Handles<Event>,
    pub modules: Handles<Module>,
    pub functions: Handles<Function>,
    pub graphs: Handles<Graph>,
    pub executables: Handles<Graph>,
}

impl CardState {
    pub fn new(model: CardModel) -> CardState {
        CardState { model, ..CardState::default() }
    }

    pub fn inject(&mut self, fault: CardFault) {
        match fault {
            CardFault::Lost { after_calls } => self.last_good_call = Some(self.counters.calls + after_calls),
            CardFault::MemoryTaken { leaving } => self.leaving = Some(leaving),
            CardFault::CopiesStall(stall) => self.copies_stall = stall,
            CardFault::LocksRefused => self.refuses_locks = true,
        }
    }

    pub fn retain(&mut self) -> Result {
        self.lost.map_or(Ok(()), Err)?;
        self.counters.retained += 1;
        Ok(())
    }

    pub fn release(&mut self) -> Result {
        require(
            self.counters.retained > 0,
            CUDA_ERROR_INVALID_CONTEXT,
            "the context is released more often than retained",
        )?;
        self.counters.retained -= 1;
        if self.counters.retained == 0 {
            (self.context, self.counters.bytes, self.counters.pinned_bytes) = (PrimaryContext::default(), 0, 0);
        }
        Ok(())
    }

    /// Starts a call on the context.
    pub fn enter(&mut self) -> Result {
        require(self.counters.retained > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context has been released")?;
        self.counters.calls += 1;
        if self.last_good_call.is_some_and(|last| self.counters.calls > last) {
            self.lost.get_or_insert(CUDA_ERROR_UNKNOWN);
        }
        Ok(self.lost.map_or(Ok(()), Err)?)
    }

    pub fn free_bytes(&self) -> usize {
        self.model.bytes - self.taken_bytes - self.counters.bytes
    }

    pub fn allocate(&mut self, space: MemoryKind, bytes: usize) -> Result<usize> {
        self.context.streams.forbid_captures()?;
        require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation cannot be empty")?;
        let on_card = if space == MemoryKind::Device { bytes } else { 0 };
        if let Some(leaving) = self.leaving.take_if(|_| on_card > 0) {
            self.taken_bytes += self.free_bytes().saturating_sub(leaving);
        }
        if on_card > self.free_bytes() {
            return Err(CUDA_ERROR_OUT_OF_MEMORY.into());
        }
        let address = self.context.memory.allocate(space, bytes)?;
        self.counters.allocations += 1;
        self.counters.bytes += on_card;
        self.counters.pinned_bytes += bytes - on_card;
        self.counters.peak_bytes = self.counters.peak_bytes.max(self.counters.bytes);
        Ok(address)
    }

    pub fn register(&mut self, start: usize, bytes: usize) -> Result {
        self.context.streams.forbid_captures()?;
        require(self.model.locks_files, CUDA_ERROR_NOT_SUPPORTED, "this card registers no read-only memory")?;
        if self.refuses_locks {
            return Err(CUDA_ERROR_OUT_OF_MEMORY.into());
        }
        self.context.memory.register(start, bytes)?;
        self.counters.registered_bytes += bytes;
        Ok(())
    }

    /// It does not wait, as nothing promises that it does: queued work that uses the memory will fault.
    pub fn free(&mut self, space: MemoryKind, address: usize) -> Result {
        self.context.streams.forbid_captures()?;
        let bytes = self.context.memory.free(space, address)?;
        let in_use =
            if space == MemoryKind::Device { &mut self.counters.bytes } else { &mut self.counters.pinned_bytes };
        *in_use -= bytes;
        Ok(())
    }

    pub fn enqueue(&mut self, stream: usize, work: StreamWork) -> Result {
        self.check(&work)?;
        let stream = self.context.streams.get(stream)?;
        match work {
            StreamWork::Kernel(_) if !stream.is_capturing() => self.counters.kernel_launches += 1,
            StreamWork::Graph(_) => {
                stream.forbid_capture()?;
                self.counters.graph_launches += 1;
            }
            _ => {}
        }
        stream.push(work)
    }

    pub fn record(&mut self, event: usize, stream: usize) -> Result {
        let (mark, captured) = (Timestamp::default(), self.context.streams.get(stream)?.is_capturing());
        self.context.events.get(event)?.latest =
            Some(EventRecord { stream, mark: mark.clone(), captured, queried: false });
        self.enqueue(stream, StreamWork::Mark(mark))
    }

    pub fn wait_for_stream(&mut self, stream: usize) -> Result {
        self.context.streams.get(stream)?.forbid_capture()?;
        self.context.streams.forbid_captures()?;
        self.run_until(stream, &Timestamp::default())
    }

    /// Waits for an event. A query is told the first time that the work has not ended, and waits the second time.
    pub fn wait_for_event(&mut self, event: usize, query: bool) -> Result {
        self.context.streams.forbid_captures()?;
        match self.context.events.get(event)?.record()? {
            Some(record) if record.mark.get().is_none() => {
                if query && !record.queried {
                    record.queried = true;
                    return Err(CUDA_ERROR_NOT_READY.into());
                }
                let EventRecord { stream, mark, .. } = record.clone();
                self.run_until(stream, &mark)
            }
            _ => Ok(()),
        }
    }

    pub fn time_of(&mut self, event: usize) -> Result<Instant> {
        let event = self.context.events.get(event)?;
        require(event.timed, CUDA_ERROR_INVALID_HANDLE, "the event was made without timing")?;
        let record = event.record()?.ok_or_else(|| violation(CUDA_ERROR_INVALID_HANDLE, "the event is unrecorded"))?;
        Ok(*record.mark.get().ok_or(CUDA_ERROR_NOT_READY)?)
    }

    /// Runs a stream's work up to the mark, or all of it, unless it is stalled. A failure loses the card.
    pub fn run_until(&mut self, stream: usize, mark: &Timestamp) -> Result {
        let mut outcome = Ok(());
        while outcome.is_ok() && mark.get().is_none() {
            let queue = &mut self.context.streams.get(stream)?.queue;
            if self.copies_stall && matches!(queue.front(), Some(StreamWork::Copy { .. })) {
                return Err(CUDA_ERROR_NOT_READY.into());
            }
            let Some(work) = queue.pop_front() else { break };
            outcome = self.run(&work);
        }
        outcome.and_then(|()| self.context.memory.check_margins()).inspect_err(|error| self.lost = Some(error.code))
    }

    /// What must hold both when work is asked for and when it runs.
    fn check(&mut self, work: &StreamWork) -> Result {
        match work {
            StreamWork::Kernel(launch) => self.context.modules.get(launch.function.module).map(drop),
            StreamWork::Copy { to, from, bytes } => {
                [to, from].into_iter().try_for_each(|&(space, start)| self.context.memory.check(space, start, *bytes))
            }
            StreamWork::Mark(_) | StreamWork::Graph(_) => Ok(()),
        }
    }

    fn run(&mut self, work: &StreamWork) -> Result {
        self.check(work)?;
        match *work {
            StreamWork::Kernel(ref launch) => {
                launch.words().try_for_each(|word| self.context.memory.forbid_foreign(word))?;
                self.backwards = !self.backwards;
                launch.run(self.backwards)?;
            }
            StreamWork::Copy { to: (space, to), from: (source, from), bytes } => {
                self.counters.direct_bytes_in += if source == MemoryKind::Registered { bytes } else { 0 };
                // SAFETY: both ranges were just found within allocations.
                unsafe { (from as *const u8).copy_to(to as *mut u8, bytes) };
                match space {
                    MemoryKind::Device => self.counters.bytes_in += bytes,
                    _ => self.counters.bytes_out += bytes,
                }
            }
            StreamWork::Mark(ref mark) => _ = mark.set(Instant::now()),
            StreamWork::Graph(_) if self.model.poses_as_real => {}
            StreamWork::Graph(ref graph) => graph.iter().try_for_each(|work| self.run(work))?,
        }
        Ok(())
    }
}
