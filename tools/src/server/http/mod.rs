//! The HTTP layer: access control, connections, timeouts and graceful shutdown.

mod body;
mod connections;
mod guard;

use std::{io, net::TcpListener, process};

use axum::Router;
use tokio::sync::oneshot;

use crate::{launch, output};
pub use body::BodyReceiver;
use connections::Connections;
pub use connections::{BusyGuard, ConnectionLimits, IdleClock};
pub use guard::AccessControl;

/// Serves until a signal or the end of the work, and then lets the running requests finish.
pub fn serve(
    listener: TcpListener,
    routes: Router,
    limits: ConnectionLimits,
    greeting: &str,
    work_ended: oneshot::Receiver<()>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut signalled = signals()?;
        let mut work_ended = Some(work_ended);
        let mut connections = Connections::new(routes, limits);
        output::tell(greeting);
        tokio::select! {
            never = connections.accept(listener) => never,
            () = signalled() => {
                output::tell("finishing the running requests; a second signal ends them");
                launch::hurry();
            }
            () = ended(&mut work_ended) => {}
        }
        let finished = async {
            connections.drain().await;
            ended(&mut work_ended).await;
        };
        tokio::select! {
            () = finished => Ok(()),
            () = signalled() => process::exit(1),
        }
    })
}

/// Unlike the receiver alone, it may be awaited again after the work has ended.
async fn ended(work: &mut Option<oneshot::Receiver<()>>) {
    if let Some(receiver) = work {
        let _ = receiver.await;
        *work = None;
    }
}

/// A function that waits for the next SIGTERM or Ctrl-C.
fn signals() -> io::Result<impl AsyncFnMut()> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_shutdown()?);
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
