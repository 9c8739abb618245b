//! The HTTP server: the OpenAI and Anthropic protocols and a chat page, over one model or several.

mod failure;
mod handler;
mod http;
mod metrics;
mod models;
mod page;
mod protocols;
mod reply;
mod request;
mod routes;
mod stats;
mod status;
mod stream;
mod tokens;
mod worker;

use std::{
    io,
    net::TcpListener,
    panic,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::Result;
use bytesize::ByteSize;
use offload::Error;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};

use failure::Failure;
pub use http::AccessControl;
use http::{BodyReceiver, ConnectionLimits};
pub use models::{ModelLoader, ServedModel};
use models::{ModelRegistry, swapper::ModelSwapper};
pub use request::RequestDefaults;
use worker::WorkerCommand;

/// Threads that parse requests and tokenize them. They share their cores with the model.
const PREPARERS: usize = 4;
/// Connections that may be open beside those of running and waiting requests. All fit the usual 1,024 descriptors.
const IDLE_CONNECTIONS: usize = 512;

/// The server's defaults, access control and limits.
pub struct ServerSettings {
    pub defaults: RequestDefaults,
    pub guard: AccessControl,
    /// How many answers a model works on at once.
    pub parallel: usize,
    /// How many requests may run or wait.
    pub max_requests: usize,
    pub max_request: ByteSize,
    pub client_timeout: Duration,
    pub shutdown_timeout: Duration,
}

/// The state that the handlers share.
struct Server {
    models: Arc<ModelRegistry>,
    started: u64,
    defaults: Arc<RequestDefaults>,
    bodies: BodyReceiver,
    /// A permit for each request that may run or wait.
    request_permits: Arc<Semaphore>,
    max_requests: usize,
    preparers: ThreadPool,
    commands: mpsc::Sender<WorkerCommand>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.models.close();
    }
}

/// Answers requests until a signal comes, or the device of an only model fails.
pub fn serve(listener: TcpListener, loader: &ModelLoader<'_>, settings: ServerSettings) -> Result<()> {
    let ServerSettings { defaults, guard, parallel, max_requests, max_request, client_timeout, shutdown_timeout } =
        settings;
    let models = Arc::new(ModelRegistry::new(loader.served_models.iter().map(|served| served.name.clone()).collect()));
    let (commands, inbox) = mpsc::channel();
    let swapper = ModelSwapper { models: &models, loader, commands: commands.clone() };
    let address = listener.local_addr()?;
    let greeting = match &models.names[..] {
        [name] => format!("serving {name} at http://{address}, with a context of {} tokens", swapper.load(0)?),
        names => format!(
            "serving {} models at http://{address}, each loaded on demand:\n  {}",
            names.len(),
            names.join("\n  ")
        ),
    };
    let limits = ConnectionLimits { connections: max_requests + IDLE_CONNECTIONS, client_timeout, shutdown_timeout };
    let server = Server {
        models: Arc::clone(&models),
        started: reply::now(),
        defaults: Arc::new(defaults),
        bodies: BodyReceiver::new(max_request, max_requests, client_timeout),
        request_permits: Arc::new(Semaphore::new(max_requests)),
        preparers: preparers()?,
        max_requests,
        commands,
    };
    let (is_working, work_ended) = oneshot::channel::<()>();
    let serve = move || http::serve(listener, routes::routes(server, guard), limits, &greeting, work_ended);
    thread::scope(|scope| {
        let named = |name: &str| thread::Builder::new().name(name.into());
        named("offload-swapper").spawn_scoped(scope, || swapper.work()).map_err(Error::Thread)?;
        let http = named("offload-http").spawn_scoped(scope, serve).map_err(Error::Thread)?;
        // The work ends when the last handler and the swapper have, or when a device fails.
        let worked = worker::work(inbox, &models, parallel);
        drop(is_working);
        http.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(worked?)
    })
}

fn preparers() -> Result<ThreadPool, Error> {
    let pool = ThreadPoolBuilder::new().num_threads(PREPARERS).thread_name(|index| format!("offload-prepare-{index}"));
    // Without a handler, a panic would end the server, and not just its request.
    pool.panic_handler(drop).build().map_err(|error| Error::Thread(io::Error::other(error)))
}
