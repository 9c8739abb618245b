//! Chooses by measurement whether a hybrid processor's efficiency cores work too.
//!
//! Beside eight performance cores they often slow decode down. Beside two they hold most of the machine's speed.

use std::{fs, path::Path, thread};

use offload_backends::cpu::Processor;

use super::{calibration::CpuBenchmark, profiles};
use crate::Error;

/// All cores are used only if they take at most this share of the time, so that noise does not decide.
const WORTHWHILE_SHARE: f64 = 0.93;

/// `fast` has a thread for each performance core. The choice is kept in `folder` for as long as a probe is.
pub(super) fn choose_cores(fast: Processor, folder: Option<&Path>) -> Processor {
    choose_by(fast, folder, request_seconds)
}

fn choose_by(fast: Processor, folder: Option<&Path>, seconds: impl Fn(&Processor) -> Result<f64, Error>) -> Processor {
    let Some(all) = fast.with_all_cores() else { return fast };
    let file = folder.map(|folder| profiles::path_in(folder, &all).with_extension("threads"));
    let kept = file.as_deref().and_then(kept_threads);
    match kept {
        Some(threads) if threads == all.threads => return all,
        Some(threads) if threads == fast.threads => return fast,
        _ => {}
    }
    // Whatever stops a measurement will be reported when the model loads.
    let (Ok(fast_s), Ok(all_s)) = (seconds(&fast), seconds(&all)) else { return fast };
    let chosen = if all_s <= WORTHWHILE_SHARE * fast_s { all } else { fast };
    if let Some((folder, file)) = folder.zip(file) {
        // Without a place to keep it, it is measured again next time.
        let _ = fs::create_dir_all(folder).and_then(|()| fs::write(file, chosen.threads.to_string()));
    }
    chosen
}

fn kept_threads(file: &Path) -> Option<usize> {
    let text = fs::read_to_string(file).ok().filter(|_| profiles::is_recent(file))?;
    text.parse().ok()
}

/// Measures on a thread of its own, since a thread that loads a model stays bound to the processor's cores.
fn request_seconds(processor: &Processor) -> Result<f64, Error> {
    // The pool that fills the weights must not inherit that binding either.
    crate::thread_pool::start()?;
    let measure = || CpuBenchmark::new(processor, false)?.request_seconds();
    thread::scope(|scope| {
        let measuring = thread::Builder::new().spawn_scoped(scope, measure).map_err(Error::Thread)?;
        measuring.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;

    use super::*;

    /// Two performance cores of ten.
    fn laptop() -> Processor {
        let detected = Processor::detect(NonZero::new(2), None, &Default::default());
        Processor { physical_cores: 10, cores: vec![0, 1, 2, 3], ..detected }
    }

    fn taking(all_s: f64) -> impl Fn(&Processor) -> Result<f64, Error> {
        move |processor| Ok(if processor.threads == 10 { all_s } else { 1.0 })
    }

    #[test]
    fn efficiency_cores_work_only_where_they_clearly_help() {
        for (all_s, threads, bound_cores) in [(0.5, 10, 0), (0.98, 2, 4), (1.4, 2, 4)] {
            let chosen = choose_by(laptop(), None, taking(all_s));
            assert_eq!((chosen.threads, chosen.cores.len()), (threads, bound_cores));
        }
    }

    #[test]
    fn the_choice_is_kept_for_the_next_run() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(choose_by(laptop(), Some(folder.path()), taking(0.5)).threads, 10);
        assert_eq!(choose_by(laptop(), Some(folder.path()), |_| panic!("measured again")).threads, 10);
    }

    #[test]
    fn measuring_leaves_the_caller_on_all_its_cores() {
        let allowed = Processor::allowed_cores();
        let bound = Processor { threads: 1, cores: allowed.iter().copied().take(1).collect(), ..laptop() };
        assert!(request_seconds(&bound).unwrap() > 0.0);
        assert_eq!(Processor::allowed_cores(), allowed);
    }
}
