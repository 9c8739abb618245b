//! Typed access to a request's JSON, in which each error names its field and unread fields are tracked.

use std::{
    cell::{Cell, RefCell},
    ops::RangeInclusive,
    sync::Arc,
};

use serde_json::{Map, Value};

use super::{RequestDefaults, images::RequestImages, json};
use crate::server::Failure;

/// A long conversation may have something to leave out in every turn.
const MOST_OMISSIONS: usize = 8;
/// A name is repeated: a model's in every chunk, and a namespace's in each of its tools.
const MOST_NAME_BYTES: usize = 1024;

/// A request's JSON, with a record of which fields have been read or left out.
pub struct RequestBody {
    pub defaults: Arc<RequestDefaults>,
    root: Value,
    /// The count of JSON values so far, those in strings that were parsed included.
    values: Cell<usize>,
    read: RefCell<Vec<&'static str>>,
    omissions: RefCell<Vec<String>>,
    omission_count: Cell<usize>,
    pub(super) images: RefCell<RequestImages>,
}

/// A value in a request, with its path. One that is absent is null.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
    body: &'a RequestBody,
}

impl RequestBody {
    pub fn parse(bytes: Vec<u8>, defaults: Arc<RequestDefaults>) -> Result<RequestBody, Failure> {
        let mut values = 0;
        let root = json::parse(bytes, &mut values)?;
        if !root.is_object() {
            return Err(Failure::invalid("the request must be a JSON object"));
        }
        let (read, omissions, omission_count, images) = Default::default();
        Ok(RequestBody { defaults, root, values: values.into(), read, omissions, omission_count, images })
    }

    /// The field at a path such as `seed` or `reasoning.effort`, which now counts as read.
    pub fn get(&self, path: &'static str) -> Field<'_> {
        self.read.borrow_mut().push(path);
        let value = path.split('.').fold(&self.root, |value, key| &value[key]);
        Field { value, path: path.to_owned(), body: self }
    }

    /// The first that is given of a field's several names.
    pub fn first(&self, paths: &[&'static str]) -> Field<'_> {
        let fields = paths.iter().map(|path| self.get(path));
        fields.reduce(Field::or).expect("a field has a name")
    }

    /// The fields that are given and have not been read: at the top, and in objects that have been read in part.
    pub fn unread(&self) -> Result<Vec<Field<'_>>, Failure> {
        let read = self.read.borrow();
        let mut unread = Vec::new();
        for (name, value) in self.root.as_object().into_iter().flatten() {
            let field = Field { value, path: name.clone(), body: self };
            if read.iter().any(|path| path.split_once('.').is_some_and(|(object, _)| object == name)) {
                unread.extend(field.object()?.into_iter().flat_map(Map::keys).map(|key| field.get(key)));
            } else {
                unread.push(field);
            }
        }
        unread.retain(|field| field.is_given() && !read.contains(&&*field.path));
        Ok(unread)
    }

    /// Records for the log that the answer will not take something into account.
    pub fn leave_out(&self, what: String) {
        self.omission_count.update(|count| count + 1);
        if self.omission_count.get() <= MOST_OMISSIONS {
            self.omissions.borrow_mut().push(what);
        }
    }

    /// What has been left out, if anything has.
    pub fn omissions(&self) -> Option<String> {
        let listed = self.omissions.borrow().join(", ");
        match self.omission_count.get() {
            0 => None,
            1..=MOST_OMISSIONS => Some(listed),
            count => Some(format!("{listed} and {} more", count - MOST_OMISSIONS)),
        }
    }
}

impl<'a> Field<'a> {
    pub fn get(&self, key: &str) -> Field<'a> {
        Field { value: &self.value[key], path: format!("{}.{key}", self.path), body: self.body }
    }

    pub fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    /// `other`, if only that is given.
    pub fn or(self, other: Field<'a>) -> Field<'a> {
        if other.is_given() && !self.is_given() { other } else { self }
    }

    /// Its `type`, or the empty string.
    pub fn kind(&self) -> &'a str {
        self.value["type"].as_str().unwrap_or_default()
    }

    /// An error that reads as the field's path, followed by `problem`.
    pub fn wrong(&self, problem: &str) -> Failure {
        Failure::of_field(&self.path, problem)
    }

    /// See [`RequestBody::leave_out`]. `what` says what the field is.
    pub fn leave_out(&self, what: &str) {
        self.body.leave_out(format!("`{}` ({what})", self.path));
    }

    /// See [`RequestImages::add`].
    pub(super) fn add_image(&self) -> Result<String, String> {
        self.body.images.borrow_mut().add(self)
    }

    /// Nothing if it is absent, and an error if `read` makes nothing of it.
    pub fn optional<T>(&self, expected: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>, Failure> {
        if !self.is_given() {
            return Ok(None);
        }
        read(self.value).map(Some).ok_or_else(|| self.wrong(&format!("must be {expected}")))
    }

    pub fn string(&self) -> Result<Option<&'a str>, Failure> {
        self.optional("a string", Value::as_str)
    }

    pub fn required_string(&self) -> Result<&'a str, Failure> {
        self.string()?.ok_or_else(|| self.wrong("is missing"))
    }

    /// The name of a model, a tool or a namespace.
    pub fn name(&self) -> Result<&'a str, Failure> {
        let name = self.required_string()?;
        if name.len() > MOST_NAME_BYTES {
            return Err(self.wrong(&format!("may have at most {MOST_NAME_BYTES} bytes")));
        }
        Ok(name)
    }

    pub fn boolean(&self) -> Result<Option<bool>, Failure> {
        self.optional("true or false", Value::as_bool)
    }

    pub fn number(&self) -> Result<Option<f32>, Failure> {
        self.optional("a number", |value| value.as_f64().map(|number| number as f32))
    }

    /// Some clients write every number with a point.
    pub fn integer(&self) -> Result<Option<i128>, Failure> {
        self.optional("a whole number", |value| {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0)?;
            Some(value.as_number()?.as_i128().unwrap_or(whole as i128))
        })
    }

    /// A whole number within these bounds.
    pub fn count(&self, bounds: RangeInclusive<usize>) -> Result<Option<usize>, Failure> {
        let within = |number: i128| number.try_into().ok().filter(|count| bounds.contains(count));
        let problem = || self.wrong(&format!("must be from {} to {}", bounds.start(), bounds.end()));
        self.integer()?.map(|number| within(number).ok_or_else(problem)).transpose()
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>, Failure> {
        self.optional("an object", Value::as_object)
    }

    /// The items of a list, or none if it is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Field<'a>> + use<'a>, Failure> {
        let Field { path, body, .. } = self.clone();
        let values = self.optional("a list", Value::as_array)?.into_iter().flatten();
        Ok(values.enumerate().map(move |(index, value)| Field { value, path: format!("{path}[{index}]"), body }))
    }

    /// The JSON that a string holds.
    pub fn embedded(&self) -> Option<Value> {
        let mut values = self.body.values.get();
        let parsed = json::parse(self.value.as_str()?.into(), &mut values);
        self.body.values.set(values);
        parsed.ok()
    }
}
