//! Accepts and closes connections. No client can hold one for ever, or keep others out by holding many.

use std::{
    io::ErrorKind,
    pin::pin,
    time::{Duration, Instant},
};

use axum::Router;
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
    time::sleep,
};
use tokio_io_timeout::TimeoutStream;

use crate::output;

/// At shutdown, how long a client has to finish sending its request or reading its answer.
const LINGER: Duration = Duration::from_secs(2);
/// How often to look again, while waiting for connections to close.
const POLL: Duration = Duration::from_millis(20);

/// The limit on open connections, and their timeouts.
#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    /// With more than this many, the one that has been idle the longest is closed.
    pub connections: usize,
    /// How long a client may take over its headers, or leave its answer unread.
    pub client_timeout: Duration,
    /// How long running requests may go on at shutdown.
    pub shutdown_timeout: Duration,
}

/// Since when a connection has been waiting for its client: `None` while the server works on its request.
/// Each request has it as an extension.
#[derive(Clone)]
pub struct IdleClock(watch::Sender<Option<Instant>>);

/// Keeps a connection from counting as idle, until it is dropped.
pub struct BusyGuard(IdleClock);

impl IdleClock {
    fn idle_since(&self) -> Option<Instant> {
        *self.0.borrow()
    }

    fn touch(&self) {
        self.0.send_replace(Some(Instant::now()));
    }

    pub fn busy(self) -> BusyGuard {
        self.0.send_replace(None);
        BusyGuard(self)
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        self.0.touch();
    }
}

/// An open connection, and the task that serves it.
struct Connection {
    task: JoinHandle<()>,
    idle_clock: IdleClock,
}

/// All open connections.
pub struct Connections {
    routes: Router,
    limits: ConnectionLimits,
    open: Vec<Connection>,
    /// Tells each connection to close after its current request.
    closing: watch::Sender<()>,
    has_evicted: bool,
}

impl Connections {
    pub fn new(routes: Router, limits: ConnectionLimits) -> Self {
        Connections { routes, limits, open: Vec::new(), closing: watch::Sender::new(()), has_evicted: false }
    }

    pub async fn accept(&mut self, listener: TcpListener) -> ! {
        loop {
            let accepted = listener.accept().await;
            self.open.retain(|connection| !connection.task.is_finished());
            match accepted {
                Ok((stream, _)) => self.start(stream),
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // The process has run out of file descriptors.
                Err(_) => self.evict().await,
            }
            if self.open.len() > self.limits.connections {
                self.evict().await;
            }
        }
    }

    fn start(&mut self, stream: TcpStream) {
        let idle_clock = IdleClock(watch::Sender::new(Some(Instant::now())));
        let (routes, closing) = (self.routes.clone(), self.closing.subscribe());
        let task = tokio::spawn(serve(stream, routes, idle_clock.clone(), self.limits.client_timeout, closing));
        self.open.push(Connection { task, idle_clock });
    }

    /// Closes the connection that has been idle the longest.
    async fn evict(&mut self) {
        let idle =
            self.open.iter().enumerate().filter_map(|(index, each)| Some((each.idle_clock.idle_since()?, index)));
        let Some((_, index)) = idle.min() else { return sleep(POLL).await };
        if !self.has_evicted {
            output::note(format_args!("{} connections are open, so idle ones are being closed", self.open.len()));
            self.has_evicted = true;
        }
        let Connection { task, .. } = self.open.swap_remove(index);
        task.abort();
        // Its descriptor is free once the task has been dropped.
        let _ = task.await;
    }

    /// Waits for the running requests, up to the limit, and closes every connection.
    pub async fn drain(mut self) {
        self.closing.send_replace(());
        let start = Instant::now();
        while !self.open.is_empty() && start.elapsed() < self.limits.shutdown_timeout {
            for Connection { task, idle_clock } in &self.open {
                if idle_clock.idle_since().is_some_and(|since| since.elapsed() > LINGER) {
                    task.abort();
                }
            }
            sleep(POLL).await;
            self.open.retain(|connection| !connection.task.is_finished());
        }
        let unfinished = self.open.iter().filter(|connection| connection.idle_clock.idle_since().is_none()).count();
        if unfinished > 0 {
            output::tell(format_args!(
                "ending the requests that are still running ({unfinished}); see --shutdown-timeout"
            ));
        }
        self.open.iter().for_each(|connection| connection.task.abort());
    }
}

async fn serve(
    stream: TcpStream,
    routes: Router,
    idle_clock: IdleClock,
    timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    // Each token is a small packet that should not wait for the next.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(timeout));
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        idle_clock.touch();
        request.extensions_mut().insert(idle_clock.clone());
        routes.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(timeout);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service));
    let outcome = tokio::select! {
        outcome = connection.as_mut() => outcome,
        _ = closing.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Some(error) = outcome.err().filter(hyper::Error::is_parse) {
        let status = if error.is_parse_too_large() { 431 } else { 400 };
        output::tell(format_args!("status {status} for a request that is not valid HTTP/1: {error}"));
    }
}
