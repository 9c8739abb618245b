//! minijinja, set up like the Jinja environment of transformers.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::tojson::tojson;
use crate::text::TextError;

const NAME: &str = "template";
/// A template comes with a downloaded model, and must not be able to run forever.
const MAX_INSTRUCTIONS: u64 = 10_000_000;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, TextError> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        // In Python, strings and dictionaries are sequences, and `None` cannot be iterated.
        environment.add_test("sequence", is_collection);
        environment.add_test("iterable", is_collection);
        // Jinja reads every kind of line end as a newline.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, replace_generation_tags(&source))?;
        Ok(Self(environment))
    }

    pub fn source(&self) -> String {
        self.0.get_template(NAME).expect("it was compiled").source().to_owned()
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String, TextError> {
        Ok(self.0.get_template(NAME)?.render(Serde(variables))?)
    }
}

impl From<Error> for TextError {
    fn from(error: Error) -> Self {
        let what = match (error.kind(), error.detail()) {
            (ErrorKind::OutOfFuel, _) => format!("it did not end within {MAX_INSTRUCTIONS} steps"),
            (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
            (kind, Some(detail)) => format!("{kind}: {detail}"),
            (kind, None) => kind.to_string(),
        };
        Self::Template(error.line().map_or(what.clone(), |line| format!("{what} (line {line})")))
    }
}

pub(super) fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

/// `{% generation %}` only marks the answers for training, so it becomes a block that always renders.
fn replace_generation_tags(source: &str) -> String {
    let parts = source.split("{%").map(|part| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some(tag @ "generation") => part.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => part.replacen(tag, "endif", 1),
            _ => part.to_owned(),
        }
    });
    parts.collect::<Vec<_>>().join("{%")
}
