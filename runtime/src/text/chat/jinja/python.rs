//! The filters, tests, functions and objects in which transformers' Jinja differs from minijinja.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{AutoEscape, Environment, Error, Output, State, Value, filters};

use super::limits::check_bytes;
use super::{failure, printing, strings, tojson::tojson};

/// Filters and a test that [`program`](super::program) puts among the instructions. No template can spell their names.
pub const ATTRIBUTE: &str = "#attribute";
pub const ITEM: &str = "#item";
pub const GENERATOR: &str = "#generator";
pub const ITERABLE: &str = "#iterable";
pub const CONCATENATED: &str = "#concatenated";

/// In Jinja `x.items` is the method even if `x` has that key, and `x['items']` is the method if it has not.
pub const DICTIONARY_METHODS: [&str; 5] = ["copy", "get", "items", "keys", "values"];
/// Jinja lacks these, or has them do something else.
const FOREIGN_FILTERS: [&str; 6] = ["bool", "chain", "lines", "pprint", "split", "zip"];
/// `strftime` pads a field to at most this.
const WIDEST_TIME_FIELD: usize = 255;

/// Makes `environment` behave like transformers' Jinja.
pub fn imitate(environment: &mut Environment<'_>) {
    for name in FOREIGN_FILTERS {
        environment.remove_filter(name);
    }
    environment.remove_global("debug");
    environment.set_formatter(emit);
    environment.set_unknown_method_callback(strings::method);

    environment.add_filter(GENERATOR, |items: Value| {
        Ok::<_, Error>(Value::from_object(PythonGenerator {
            items: items.try_iter()?.collect(),
            taken: AtomicUsize::new(0),
        }))
    });
    environment
        .add_filter(ATTRIBUTE, |value: &Value, name: &str| method_of(value).map_or_else(|| value.get_attr(name), Ok));
    environment.add_filter(ITEM, |value: &Value, key: &Value| {
        value.get_item(key).map(|item| method_of(value).filter(|_| item.is_undefined()).unwrap_or(item))
    });
    environment.add_test(ITERABLE, |value: Value| iterable(value).map(|_| true));
    environment.add_filter(CONCATENATED, |state: &State, pair: Value| strings::join(state, pair, None));
    environment.add_filter("string", printing::printed);
    environment.add_filter("tojson", tojson);
    environment.add_filter("list", |state: &State, items: Value| filters::list(state, iterable(items)?));
    environment.add_filter("join", strings::join);
    environment.add_filter("escape", strings::escape);
    environment.add_filter("e", strings::escape);
    environment.add_filter("format", strings::format);
    environment.add_filter("trim", strings::trim);
    environment.add_filter("indent", strings::indent);

    // In Python, strings and dictionaries are sequences, and `None` cannot be iterated.
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", |value: &Value| is_iterable(value) && !is_generator(value));

    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        check_bytes(format.len() + format.matches('%').count() * WIDEST_TIME_FIELD)?;
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
}

/// A Python generator, as `map` and `select` return. It is true even when empty, has no length, and yields each item
/// once.
#[derive(Debug)]
pub struct PythonGenerator {
    pub items: Vec<Value>,
    taken: AtomicUsize,
}

impl Object for PythonGenerator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let generator = Arc::clone(self);
        Enumerator::Iter(Box::new((self.taken.load(Ordering::Relaxed)..self.items.len()).map(move |index| {
            generator.taken.store(index + 1, Ordering::Relaxed);
            generator.items[index].clone()
        })))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        None
    }
}

/// A method that was looked up and not called. It is true, and has neither fields nor text.
#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

fn method_of(value: &Value) -> Option<Value> {
    (value.kind() == ValueKind::Map && !is_changing(value)).then(|| Value::from_object(Method))
}

/// Whether it is a namespace or a loop. minijinja keeps their types to itself.
pub fn is_changing(value: &Value) -> bool {
    value
        .as_object()
        .is_some_and(|object| ["::Namespace", "::Loop"].iter().any(|name| object.type_name().ends_with(name)))
}

pub fn is_generator(value: &Value) -> bool {
    value.downcast_object_ref::<PythonGenerator>().is_some()
}

fn is_iterable(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

pub fn iterable(value: Value) -> Result<Value, Error> {
    if value.is_none() { Err(failure("none is not iterable")) } else { Ok(value) }
}

fn emit(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    let printed = printing::printed(state, value.clone())?;
    let text = printed.as_str().unwrap_or_default();
    if value.is_safe() || *state.auto_escape() == AutoEscape::None {
        return Ok(output.write_str(text)?);
    }
    Ok(printing::write_escaped(output, text)?)
}
