//! Renders Jinja templates with minijinja, configured like transformers' environment and held within limits.

mod limits;
mod printing;
mod program;
mod python;
mod source;
mod strings;
mod tojson;

use std::{collections::BTreeMap, sync::Arc};

use minijinja::machinery::{eval, make_string_output};
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use crate::text::TextError;
pub(in crate::text) use tojson::spaced;

/// The source of a template that is known to compile. Compiling is cheap, so each rendering does it again.
pub(super) struct Jinja(Arc<str>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, TextError> {
        let source: Arc<str> = source::prepare(source)?.into();
        let checked = Arc::clone(&source);
        limits::within_time(move || program::compile(&checked).map(drop))?;
        Ok(Self(source))
    }

    pub fn source(&self) -> &str {
        &self.0
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String, TextError> {
        let source = Arc::clone(&self.0);
        let variables = Value::from(Serde(variables));
        Ok(limits::within_time(move || {
            let instructions = program::compile(&source)?;
            let no_blocks = BTreeMap::new();
            let mut text = String::new();
            let mut environment = Environment::new();
            let steps = limits::steps_for(&variables)?;
            limits::enforce(&mut environment, steps);
            python::imitate(&mut environment);
            let output = &mut make_string_output(&mut text);
            eval(&environment, &instructions, variables, &no_blocks, output, AutoEscape::None)
                .map_err(|error| limits::name_steps(error, steps))?;
            limits::check_bytes(text.len()).map(|()| text)
        })?)
    }
}

impl From<Error> for TextError {
    fn from(error: Error) -> Self {
        let what = match (error.kind(), error.detail()) {
            (ErrorKind::InvalidOperation | ErrorKind::OutOfFuel, Some(detail)) => detail.to_owned(),
            (kind, Some(detail)) => format!("{kind}: {detail}"),
            (kind, None) => kind.to_string(),
        };
        let message = error.line().map_or(what.clone(), |line| format!("{what} (line {line})"));
        if limits::is_past_limit(&error) { Self::TemplateLimit(message) } else { Self::Template(message) }
    }
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
