//! Running as one of several processes that `mpirun` or `srun` has started.

#[cfg(all(feature = "mpi", target_os = "linux"))]
mod binding;
#[cfg(feature = "mpi")]
#[allow(unsafe_code)]
mod mpi;
mod stdin;

use std::{env, process, sync::OnceLock, thread, time::Duration};

use anyhow::Result;
use offload::internals::Cluster;

pub use self::stdin::StdinKind;
use crate::{flags::FollowerJob, output};

/// The variables in which Open MPI, MPICH and Slurm give a process its number, and the number of processes.
const VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// After a failure, rank 0 has this long to tell its clients. The others wait twice as long, so that it speaks first.
const GRACE: Duration = Duration::from_secs(2);
/// A launcher that has lost a rank sends the others SIGTERM, and kills them a second later.
const PATIENCE_AFTER_SIGNAL: Duration = Duration::from_millis(500);
/// `MPI_Finalize` waits for every rank, even for one that has died since the work ended.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(10);

static CLUSTER: OnceLock<Cluster> = OnceLock::new();

/// This process's rank among those that a launcher has started.
#[derive(Clone, Copy)]
pub struct LaunchedRank {
    pub rank: usize,
    ranks: usize,
}

/// `None` unless there are several.
pub fn launched() -> Option<LaunchedRank> {
    let number = |name| env::var(name).ok()?.parse().ok();
    let told = VARIABLES
        .into_iter()
        .find_map(|[rank, ranks]| Some(LaunchedRank { rank: number(rank)?, ranks: number(ranks)? }));
    told.filter(|launched| launched.ranks > 1)
}

/// The cluster, once it has been joined.
pub fn cluster() -> Option<&'static Cluster> {
    CLUSTER.get()
}

impl LaunchedRank {
    #[cfg(feature = "mpi")]
    fn join(self) -> Result<Option<Cluster>> {
        let (transport, host) = mpi::start(self.ranks)?;
        Ok(Some(Cluster::join(Box::new(transport), &host)?))
    }

    /// Refuses on rank 0. The other ranks end in silence, since their failure would have the launcher kill that one.
    #[cfg(not(feature = "mpi"))]
    fn join(self) -> Result<Option<Cluster>> {
        anyhow::ensure!(
            self.rank > 0,
            "a launcher has started {} processes, but this offload was built without MPI; build it with `--features mpi`",
            self.ranks
        );
        Ok(None)
    }

    /// Joins the cluster. Rank 0 then calls `lead`, and the others run their parts of the model in `job`.
    pub fn run(self, job: FollowerJob<'_>, lead: impl FnOnce() -> Result<()>) -> Result<()> {
        #[cfg(all(feature = "mpi", target_os = "linux"))]
        binding::widen(job.placement.devices.host_options().threads);
        let Some(cluster) = self.join()? else { return Ok(()) };
        let cluster = CLUSTER.get_or_init(|| cluster);
        let watchdog = spawn(|| watch(cluster))?;
        if self.rank == 0 {
            lead()?;
        } else if let Err(error) = job.follow(cluster) {
            // Rank 0 tells the user, and its end is then this rank's too.
            cluster.give_up(&error);
            let _ = watchdog.join();
        }
        spawn(|| {
            thread::sleep(FINALIZE_TIMEOUT);
            process::exit(0)
        })?;
        cluster.leave();
        Ok(())
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>, offload::Error> {
    thread::Builder::new().name("offload-watch".into()).spawn(work).map_err(offload::Error::Thread)
}

/// Ends the process once the cluster has failed, whatever its other threads are busy with or waiting for.
fn watch(cluster: &Cluster) {
    let failure = loop {
        match cluster.failure() {
            Some(failure) => break failure,
            None => thread::sleep(Duration::from_millis(100)),
        }
    };
    thread::sleep(if cluster.rank() == 0 { GRACE } else { 2 * GRACE });
    output::tell(format_args!("error: {failure}"));
    offload::abandon_writes(|| process::exit(1));
}

/// For a server that got a signal: running requests must hear of a dead rank before this process is killed.
pub fn hurry() {
    if let Some(cluster) = cluster() {
        cluster.set_patience(PATIENCE_AFTER_SIGNAL);
    }
}

/// For any other process that got SIGTERM. Every rank lives on for a moment, so that only a dead one falls silent.
pub fn name_lost_rank() {
    let Some(cluster) = cluster() else { return };
    hurry();
    thread::sleep(PATIENCE_AFTER_SIGNAL.mul_f32(1.5));
    if let Some(failure) = cluster.failure().filter(|_| cluster.rank() == 0) {
        output::tell(format_args!("error: {failure}"));
    }
}
