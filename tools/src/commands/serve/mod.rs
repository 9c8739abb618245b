//! `offload serve`: finds the models, and hands them to the server.

mod catalog;

use std::{
    env,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::{
    Args,
    builder::{NonEmptyStringValueParser, RangedU64ValueParser},
    value_parser,
};
use offload::{
    Options,
    text::{Conversation, Pooling},
};

use crate::{
    UsageError,
    flags::{AnswerFlags, FollowerJob, GeneratorFlags, ModelFlags, TemplateFlags},
    server::{self, AccessControl, ModelLoader, RequestDefaults, ServerSettings},
};

/// The arguments of `offload serve`.
#[derive(Args)]
pub struct ServeCommand {
    #[command(flatten)]
    model: ModelFlags,
    /// Further models, which are loaded as requests name them. A folder stands
    /// for the models in it
    #[arg(value_name = "MODEL", verbatim_doc_comment)]
    more: Vec<PathBuf>,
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
    /// Admit web pages from here, as in http://localhost:3000. May be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<String>,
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
    /// How long a client may take to send its headers or its body, or leave its answer unread
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    shutdown_timeout: u32,
    /// Embed by last, mean, weightedmean or cls [default: the model's, or last]
    #[arg(long, value_name = "WAY")]
    pooling: Option<Pooling>,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    generator: GeneratorFlags,
}

/// An origin as a browser sends it.
fn parse_origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let has_only_host =
        origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
    if !has_only_host && origin != "*" {
        return Err("give a scheme and a host, as in http://localhost:3000, or * for every page");
    }
    let usual_port = if origin.starts_with("https:") { ":443" } else { ":80" };
    Ok(origin.trim_end_matches(usual_port).to_owned())
}

impl ServeCommand {
    pub fn follower_job(&self) -> FollowerJob<'_> {
        self.generator.follower_job(&self.model)
    }

    pub fn execute(&self) -> Result<()> {
        let conversation = Conversation { schema: self.answer.schema()?, ..self.template.conversation() };
        let defaults = RequestDefaults { request: self.answer.request()?, conversation };
        let key = self.api_key.clone().or_else(|| env::var("OFFLOAD_API_KEY").ok().filter(|key| !key.is_empty()));
        // A port that is taken should not cost a model's load.
        let listener = self.listen(key.is_some())?;
        let hosts = listener.local_addr()?.ip().is_loopback().then(|| self.allow_host.clone());
        let models = catalog::find(&self.model, &self.more, &self.generator)?;
        let options = Options { parallel: NonZeroUsize::new(self.parallel), ..self.generator.options(&self.model)? };
        let settings = ServerSettings {
            defaults,
            guard: AccessControl { key, hosts, origins: self.allow_origin.clone() },
            parallel: self.parallel,
            max_requests: self.parallel + usize::from(self.queue),
            max_request: self.max_request,
            client_timeout: Duration::from_secs(self.client_timeout.into()),
            shutdown_timeout: Duration::from_secs(self.shutdown_timeout.into()),
        };
        server::serve(listener, &ModelLoader::new(models, &self.generator, options, self.pooling)?, settings)
    }

    fn listen(&self, has_key: bool) -> Result<TcpListener> {
        let failed = |error| anyhow!("cannot listen on port {} of {}: {error}", self.port, self.host);
        let addresses: Vec<SocketAddr> = (&*self.host, self.port).to_socket_addrs().map_err(failed)?.collect();
        if !has_key && addresses.iter().any(|address| !address.ip().is_loopback()) {
            return Err(UsageError(format!("other machines can reach {}, so it needs --api-key", self.host)).into());
        }
        TcpListener::bind(&addresses[..]).map_err(failed)
    }
}
