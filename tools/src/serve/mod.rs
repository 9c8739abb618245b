//! `offload serve`: the OpenAI and Anthropic protocols, over one generator.

mod body;
mod chat_completions;
mod completions;
mod exchange;
mod failure;
mod fields;
mod guard;
mod messages;
mod responses;
mod worker;

use std::{
    env, future, io,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    num::NonZeroUsize,
    panic, process,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use anyhow::{Result, anyhow};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, Uri},
    middleware,
    response::Response,
    routing::{get, post},
    serve::ListenerExt,
};
use bytesize::ByteSize;
use clap::{
    Args,
    builder::{NonEmptyStringValueParser, RangedU64ValueParser},
};
use offload::{Options, Prompter, text::Sampling};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, oneshot};

use crate::{
    WrongCall,
    answer_flags::AnswerFlags,
    flags::{ModelFlags, PlacementFlags},
    output, plan,
};
use exchange::answer;
use failure::Failure;
use guard::Guard;
use worker::{Job, Totals};

/// Threads that read requests and tokenize them. They share their cores with the model.
const PREPARERS: usize = 4;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    /// The address. Any but loopback needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that clients must send [default: $OFFLOAD_API_KEY]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Also answer to this Host, as a proxy in front needs. May be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// How many requests to work on at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=Options::MAX_PARALLEL as u64))]
    parallel: usize,
    /// How many more may wait; the rest get status 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The largest request; a larger one gets status 413
    #[arg(long, value_name = "SIZE", default_value = "32MiB")]
    max_request: ByteSize,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

/// What the handlers share.
struct Server {
    name: String,
    started: u64,
    context: usize,
    plan: Value,
    prompter: Arc<Prompter>,
    sampling: Sampling,
    max_request: ByteSize,
    /// A permit for each request that may run or wait.
    places: Arc<Semaphore>,
    place_count: usize,
    /// A permit for each body that may be arriving.
    readers: Semaphore,
    jobs: mpsc::Sender<Job>,
    totals: Arc<Mutex<Totals>>,
}

impl Serve {
    pub fn execute(&self) -> Result<()> {
        let sampling = self.answer.sampling()?;
        let key = self.api_key.clone().or_else(|| env::var("OFFLOAD_API_KEY").ok().filter(|key| !key.is_empty()));
        // A port that is taken should not cost a model's load.
        let listener = self.listen(key.is_some())?;
        let address = listener.local_addr()?;
        let guard = Guard { key, hosts: address.ip().is_loopback().then(|| self.allow_host.clone()) };
        let (model, mut generator) =
            self.answer.load(&self.model, &self.placement, NonZeroUsize::new(self.parallel), false)?;

        let (plan, place_count) = (generator.engine().plan(), self.parallel + usize::from(self.queue));
        let (context, (jobs, inbox), totals) = (plan.limits.context, mpsc::channel(), Arc::default());
        let server = Server {
            name: self.model.name(),
            started: fields::now(),
            plan: plan::to_json(&model, plan, plan.predict(0)),
            prompter: Arc::clone(generator.prompter()),
            max_request: self.max_request,
            places: Arc::new(Semaphore::new(place_count)),
            readers: Semaphore::new(place_count),
            totals: Arc::clone(&totals),
            context,
            sampling,
            place_count,
            jobs,
        };
        let greeting = format!("serving {} at http://{address}, with a context of {context} tokens", server.name);
        let (is_working, work_ended) = oneshot::channel::<()>();
        let http = thread::spawn(move || serve(listener, routes(server, guard), &greeting, work_ended));
        // The work ends when the last handler has, or when a device fails.
        let worked = worker::work(&mut generator, inbox, &totals);
        drop(is_working);
        http.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(worked?)
    }

    fn listen(&self, has_key: bool) -> Result<TcpListener> {
        let failed = |error| anyhow!("cannot listen on port {} of {}: {error}", self.port, self.host);
        let addresses: Vec<SocketAddr> = (&*self.host, self.port).to_socket_addrs().map_err(failed)?.collect();
        if !has_key && addresses.iter().any(|address| !address.ip().is_loopback()) {
            return Err(WrongCall(format!("other machines can reach {}, so it needs --api-key", self.host)).into());
        }
        TcpListener::bind(&addresses[..]).map_err(failed)
    }
}

fn routes(server: Server, guard: Guard) -> Router {
    let refuse = |status, what: &'static str| {
        move |uri: Uri| future::ready::<Response>(Failure::new(status, format!("{} {what}", uri.path())).at(&uri))
    };
    Router::new()
        .route("/v1/chat/completions", post(answer::<chat_completions::Body>))
        .route("/v1/completions", post(answer::<completions::Body>))
        .route("/v1/responses", post(answer::<responses::Body>))
        .route("/v1/messages", post(answer::<messages::Body>))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(server): State<Arc<Server>>| Json(server.model())))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/plan", get(async |State(server): State<Arc<Server>>| Json(server.plan.clone())))
        .route("/timings", get(async |State(server): State<Arc<Server>>| Json(Totals::json(&server.totals))))
        .fallback(refuse(StatusCode::NOT_FOUND, "is not served here"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "takes another method"))
        .layer(DefaultBodyLimit::max(server.max_request.0.try_into().unwrap_or(usize::MAX)))
        .layer(middleware::from_fn_with_state(Arc::new(guard), Guard::check))
        .with_state(Arc::new(server))
}

impl Server {
    /// With the fields of both protocols.
    fn model(&self) -> Value {
        json!({
            "id": self.name,
            "object": "model",
            "type": "model",
            "display_name": self.name,
            "created": self.started,
            "created_at": "1970-01-01T00:00:00Z",
            "owned_by": "offload",
            "context_length": self.context,
        })
    }
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let name = &server.name;
    Json(json!({ "object": "list", "data": [server.model()], "has_more": false, "first_id": name, "last_id": name }))
}

/// Serves until a signal or the end of the work, and then until the running requests are answered.
fn serve(listener: TcpListener, routes: Router, greeting: &str, work_ended: oneshot::Receiver<()>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(PREPARERS).enable_all().build()?;
    runtime.block_on(async {
        // Each token is a small packet that should not wait for the next.
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
        #[cfg(unix)]
        let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
        #[cfg(windows)]
        let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
        let mut signalled = async move || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = tokio::signal::ctrl_c() => {}
            }
        };
        let (stop, stopped) = oneshot::channel();
        let watch = async move {
            tokio::select! {
                () = signalled() => output::tell("finishing the running requests; a second signal ends them"),
                _ = work_ended => {}
            }
            let _ = stop.send(());
            signalled().await;
            process::exit(1)
        };
        output::tell(greeting);
        let served = axum::serve(listener, routes).with_graceful_shutdown(async { _ = stopped.await });
        tokio::select! {
            outcome = served.into_future() => outcome,
            never = watch => never,
        }
    })
}
