//! Reads the values in a document, and notes which have been read.
//!
//! An error names a field's path and not its value, which may be a secret.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use anyhow::{Error, Result, anyhow};
use yaml_serde::Value;

static ABSENT: Value = Value::Null;

/// The addresses of the values that have been read.
#[derive(Default)]
pub struct Notes(RefCell<HashSet<*const Value>>);

/// A place in a document. It may be absent, which is the same as null.
#[derive(Clone)]
pub struct Field<'a> {
    value: &'a Value,
    origin: &'a str,
    path: String,
    notes: &'a Notes,
}

impl<'a> Field<'a> {
    /// Returns a whole document. `origin` says in messages where it is from.
    pub fn root(value: &'a Value, origin: &'a str, notes: &'a Notes) -> Self {
        Self {
            value,
            origin,
            path: String::new(),
            notes,
        }
    }

    /// Returns whether the document has a value here.
    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// Returns an error about this field.
    pub fn error(&self, problem: impl Display) -> Error {
        anyhow!("{self} {problem}")
    }

    /// Returns a key's value, and notes it as read.
    pub fn get(&self, key: &str) -> Result<Self> {
        let field = self.peek(key)?;
        self.notes.0.borrow_mut().insert(field.value);
        Ok(field)
    }

    /// Returns a key's value, which is refused unless it is also read with `get`.
    pub fn peek(&self, key: &str) -> Result<Self> {
        match self.value {
            Value::Null => Ok(self.child(key, &ABSENT)),
            Value::Mapping(map) => Ok(self.child(key, map.get(key).unwrap_or(&ABSENT))),
            _ => Err(self.error("must be an object")),
        }
    }

    /// Returns this field if it is set, and otherwise `other`.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() { self } else { other }
    }

    fn child(&self, key: &str, value: &'a Value) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            value,
            path: format!("{}{dot}{key}", self.path),
            ..*self
        }
    }

    /// Returns the items of a list.
    pub fn items(&self) -> Result<Vec<Self>> {
        let values = match self.value {
            Value::Null => return Ok(Vec::new()),
            Value::Sequence(values) => values,
            _ => return Err(self.error("must be a list")),
        };
        let item = |(index, value)| Self {
            value,
            path: format!("{}[{index}]", self.path),
            ..*self
        };
        Ok(values.iter().enumerate().map(item).collect())
    }

    /// Returns all the keys and values of an object, and notes them as read.
    pub fn entries(&self) -> Result<Vec<(String, Self)>> {
        let map = match self.value {
            Value::Null => return Ok(Vec::new()),
            Value::Mapping(map) => map,
            _ => return Err(self.error("must be an object")),
        };
        let mut entries = Vec::new();
        for (key, value) in map {
            let key = scalar_text(key).ok_or_else(|| self.error("has a key that is no string"))?;
            self.notes.0.borrow_mut().insert(value);
            entries.push((key.clone(), self.child(&key, value)));
        }
        Ok(entries)
    }

    /// Returns a string, which is empty if it is absent.
    pub fn text(&self) -> Result<String> {
        match self.value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            _ => Err(self.error("must be a string; put it in quotes")),
        }
    }

    /// Returns a string that is not empty.
    pub fn required_text(&self) -> Result<String> {
        let text = self.text()?;
        if text.is_empty() {
            return Err(self.error("is required"));
        }
        Ok(text)
    }

    /// Returns a string or a number as text.
    pub fn scalar(&self) -> Result<String> {
        scalar_text(self.value).ok_or_else(|| self.error("must be a number or a string"))
    }

    /// Returns a list of strings.
    pub fn texts(&self) -> Result<Vec<String>> {
        self.items()?.iter().map(Self::text).collect()
    }

    /// Returns an object of strings, such as labels.
    pub fn text_map(&self) -> Result<BTreeMap<String, String>> {
        let mut map = BTreeMap::new();
        for (key, field) in self.entries()? {
            map.insert(key, field.text()?);
        }
        Ok(map)
    }

    /// Returns one of `choices`, or an empty string if it is absent.
    pub fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.text()?;
        match choices.iter().find(|choice| **choice == text) {
            Some(choice) => Ok(choice),
            None if text.is_empty() => Ok(""),
            None => Err(self.error(format!("is supported only as {}", choices.join(" or ")))),
        }
    }

    /// Returns a boolean. Kubernetes reads YAML 1.1, which also has `yes` and `no`.
    pub fn boolean(&self) -> Result<Option<bool>> {
        let word = self.value.as_str().map(str::to_ascii_lowercase);
        match (self.value, word.as_deref()) {
            (Value::Null, _) => Ok(None),
            (Value::Bool(value), _) => Ok(Some(*value)),
            (_, Some("yes" | "on")) => Ok(Some(true)),
            (_, Some("no" | "off")) => Ok(Some(false)),
            _ => Err(self.error("must be true or false")),
        }
    }

    /// Returns a boolean that is false if it is absent.
    pub fn is_true(&self) -> Result<bool> {
        Ok(self.boolean()? == Some(true))
    }

    /// Returns a whole number. In YAML 1.1, `0644` is octal.
    pub fn number(&self) -> Result<Option<u32>> {
        let number = match self.value {
            Value::Null => return Ok(None),
            Value::String(text) if text.starts_with('0') => u64::from_str_radix(text, 8).ok(),
            value => value.as_u64(),
        };
        match number.and_then(|number| i32::try_from(number).ok()) {
            Some(number) => Ok(Some(number.unsigned_abs())),
            None => Err(self.error("must be a whole number from 0 to 2147483647")),
        }
    }

    /// Adds to `found` the fields below this one that have a value and have not been read, except
    /// those whose names are `ignored`.
    pub fn list_unread(&self, ignored: &[String], found: &mut Vec<String>) {
        for item in self.items().unwrap_or_default() {
            item.list_unread(ignored, found);
        }
        for (key, value) in self.value.as_mapping().into_iter().flatten() {
            let key = scalar_text(key).unwrap_or_else(|| "?".into());
            let child = self.child(&key, value);
            let was_read = self.notes.0.borrow().contains(&std::ptr::from_ref(value));
            if was_read {
                child.list_unread(ignored, found);
            } else if child.is_set() && !ignored.contains(&key) {
                found.push(child.to_string());
            }
        }
    }
}

impl Display for Field<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.path.as_str() {
            "" => write!(f, "{}", self.origin),
            // A key may have a line break, which would forge a line of the message.
            path => write!(f, "{}: {}", self.origin, path.escape_debug()),
        }
    }
}

fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
