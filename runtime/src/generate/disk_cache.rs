//! The prefix cache on disk: a file in a [`CacheFolder`] for each KV page, which prompts that begin alike share.
//!
//! A file's key is a hash of the model, of the devices that hold its caches, and of all tokens up to the file's end.
//! A model with recurrent states or sliding windows also needs the [`CachePart::End`] of the length that it resumes from.

use offload_kernels::PAGE_TOKENS;
use offload_placement::WindowPool;
use sha2::{Digest, Sha256};

use super::{prompt_images::before_any_image, running::RunningAnswer};
use crate::{
    CacheFolder, Machine, Model,
    cluster::ModelFingerprint,
    engine::{CachePart, Engine, EngineError, SequenceId},
    files::CacheFileKey,
};

/// An end is as large as a thousand tokens' pages, so a shorter sequence is read again instead.
const LEAST_TOKENS_OF_END: usize = 256;
/// A restore reads every page, so it must gain this share of its tokens over what memory holds.
const LEAST_GAIN: usize = 16;

/// Saves and restores one model's KV pages and states in a cache folder.
pub(super) struct DiskCache {
    folder: CacheFolder,
    /// The hash that every key starts from.
    root: [u8; 32],
    /// Whether the model has recurrent states or sliding windows.
    needs_ends: bool,
}

fn hash(earlier: &[u8; 32], tokens: &[u32]) -> [u8; 32] {
    Sha256::new().chain_update(earlier).chain_update(bytemuck::cast_slice(tokens)).finalize().into()
}

/// All that the bytes of a cache depend on, apart from the tokens and from rounding.
fn describe(model: &Model, machine: &Machine, engine: &Engine) -> String {
    let (plan, fingerprint) = (engine.plan(), ModelFingerprint::of(model, &model.network().program));
    let files = model.checkpoint().weight_stamps();
    let homes =
        Vec::from_iter(engine.text_caches().into_iter().map(|(device, cache)| (cache, &plan.hardware()[device].name)));
    let window = WindowPool::of(plan.program(), plan.limits()).map(|pool| pool.window);
    let (version, kv_format) = (env!("CARGO_PKG_VERSION"), plan.limits().kv_format);
    format!("{version} {fingerprint:?} {files:?} {} {homes:?} {kv_format} {window:?}", machine.isa().name())
}

impl DiskCache {
    pub fn new(folder: CacheFolder, model: &Model, machine: &Machine, engine: &Engine) -> Self {
        let needs_ends = engine.plan().limits().saved_state_bytes(&model.network().program) > 0;
        DiskCache { folder, root: Sha256::digest(describe(model, machine, engine)).into(), needs_ends }
    }

    /// Makes `keys` those of the full pages of `tokens`. It may have the first ones already.
    fn extend_keys(&self, keys: &mut Vec<CacheFileKey>, tokens: &[u32]) {
        keys.truncate(tokens.len() / PAGE_TOKENS);
        for page in tokens.chunks_exact(PAGE_TOKENS).skip(keys.len()) {
            keys.push(CacheFileKey { hash: hash(keys.last().map_or(&self.root, |key| &key.hash), page), length: 0 });
        }
    }

    /// `pages` has at least the keys of their full pages.
    fn key_of_end(&self, pages: &[CacheFileKey], tokens: &[u32]) -> CacheFileKey {
        let full = tokens.len() / PAGE_TOKENS;
        let earlier = pages[..full].last().map_or(&self.root, |key| &key.hash);
        CacheFileKey { hash: hash(earlier, &tokens[full * PAGE_TOKENS..]), length: tokens.len() }
    }

    /// The longest start of `tokens` that it has, if that is worth more than the `held` ones that are in memory.
    pub fn longest(&self, tokens: &[u32], held: usize) -> Option<usize> {
        let mut pages = Vec::new();
        self.extend_keys(&mut pages, tokens);
        let readable = pages.iter().take_while(|&&key| self.folder.can_read(key)).count();
        let length = if self.needs_ends {
            let lengths =
                self.folder.lengths().into_iter().filter(|&it| it <= tokens.len() && it / PAGE_TOKENS <= readable);
            lengths.filter(|&length| self.folder.can_read(self.key_of_end(&pages, &tokens[..length]))).max()?
        } else {
            readable * PAGE_TOKENS
        };
        let outside_images = before_any_image(tokens, length);
        if outside_images < length {
            return self.longest(&tokens[..outside_images], held);
        }
        (length > held + length / LEAST_GAIN).then_some(length)
    }

    /// Fills a sequence that [`Engine::create_unfilled`] has made for `tokens`. Returns whether every file was sound.
    pub fn restore(&self, engine: &mut Engine, sequence: SequenceId, tokens: &[u32]) -> Result<bool, EngineError> {
        let (mut pages, mut buffer) = (Vec::new(), Vec::new());
        self.extend_keys(&mut pages, tokens);
        let end = self.needs_ends.then(|| (CachePart::End, self.key_of_end(&pages, tokens)));
        let parts = (0..).map(CachePart::Page).zip(pages.iter().copied()).chain(end);
        let mut is_sound = true;
        for (part, key) in parts.clone() {
            // Reading on deletes every damaged file at once, so that all are written anew.
            match self.folder.read(key, engine.part_bytes(sequence, part), &mut buffer) {
                Some(bytes) if is_sound => engine.import(sequence, part, bytes)?,
                _ => is_sound = false,
            }
        }
        self.folder.touch(parts.map(|(_, key)| key).collect());
        Ok(is_sound)
    }

    /// Queues an answer's new pages, as far as the disk keeps up. Its end is queued too if it `can_resume_here`.
    pub fn keep(
        &self,
        engine: &mut Engine,
        running: &mut RunningAnswer,
        can_resume_here: bool,
    ) -> Result<(), EngineError> {
        let RunningAnswer { answer, sequence, held, stored_pages, .. } = running;
        let tokens = &answer.keys()[..*held];
        while stored_pages.len() < tokens.len() / PAGE_TOKENS && (can_resume_here || !self.folder.is_behind()) {
            let page = stored_pages.len();
            self.extend_keys(stored_pages, &tokens[..(page + 1) * PAGE_TOKENS]);
            self.write(engine, (*sequence, CachePart::Page(page)), stored_pages[page], page)?;
        }
        if !can_resume_here {
            return Ok(());
        }
        let end = (self.needs_ends && *held >= LEAST_TOKENS_OF_END).then(|| self.key_of_end(stored_pages, tokens));
        if let Some(key) = end {
            self.write(engine, (*sequence, CachePart::End), key, stored_pages.len())?;
        }
        self.folder.touch(stored_pages.iter().copied().chain(end).collect());
        Ok(())
    }

    /// Leaves out what would push the sequence's own `earlier` pages out of the folder.
    fn write(
        &self,
        engine: &mut Engine,
        (sequence, part): (SequenceId, CachePart),
        key: CacheFileKey,
        earlier: usize,
    ) -> Result<(), EngineError> {
        let mut bytes = key.header();
        let [page, own] = [CachePart::Page(0), part].map(|it| engine.part_bytes(sequence, it) + 2 * bytes.len());
        if !self.folder.knows(key) && (earlier * page + own) as u64 <= self.folder.most_bytes() {
            bytes.reserve_exact(own);
            engine.export(sequence, part, &mut bytes)?;
            self.folder.write(key, bytes);
        }
        Ok(())
    }
}
