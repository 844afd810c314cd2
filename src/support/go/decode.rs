//! Go's rules for filling a type from a document, as a serde `Deserializer`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::{self, Display};

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, MapAccess,
    SeqAccess, Visitor,
};

use super::error::Error;
use super::node::Node;
use super::{json, yaml};

/// The deepest nesting that is decoded, which protects the stack. Only a field that takes any value
/// can nest this deep.
const MAX_DEPTH: usize = 128;
/// The most keys and values that are decoded, since they take far more memory than their text. The
/// value of an unknown key is not decoded, and does not count.
const MAX_PARTS: usize = 250_000;
/// The most keys that are recorded in each list, which keeps it small for a hostile document.
const MAX_RECORDED_KEYS: usize = 4096;
/// The most characters of a key that are shown, for the same reason.
const MAX_KEY_SHOWN: usize = 200;

/// What all the decoders of one document share.
pub struct DocumentState {
    /// How many more keys and values may be decoded.
    parts_left: Cell<usize>,
    /// The paths of the keys that were given more than once.
    pub repeated_keys: RefCell<Vec<String>>,
    /// The paths of the keys that matched no field.
    pub unknown_keys: RefCell<Vec<String>>,
}

impl Default for DocumentState {
    fn default() -> Self {
        Self {
            parts_left: MAX_PARTS.into(),
            repeated_keys: RefCell::default(),
            unknown_keys: RefCell::default(),
        }
    }
}

impl DocumentState {
    /// Parses the outermost level of a `Node::Json`. Any other node is returned as it is.
    fn open<'a>(&self, value: Node<'a>) -> Result<Node<'a>, Error> {
        let Node::Json(text) = value else {
            return Ok(value);
        };
        json::open(text, &self.parts_left).ok_or_else(|| {
            Error::custom(format_args!(
                "the document has more than {MAX_PARTS} keys and values"
            ))
        })
    }
}

fn record_key(keys: &RefCell<Vec<String>>, place: &Place) {
    let mut keys = keys.borrow_mut();
    if keys.len() < MAX_RECORDED_KEYS {
        keys.push(place.to_string());
    }
}

/// Where a value is in its document. It is shown like `layers[2].size`.
#[derive(Clone, Copy)]
enum Place<'a> {
    Root,
    Key(&'a Place<'a>, &'a str),
    Index(&'a Place<'a>, usize),
}

impl Place<'_> {
    fn depth(&self) -> usize {
        match self {
            Self::Root => 0,
            Self::Key(parent, _) | Self::Index(parent, _) => parent.depth() + 1,
        }
    }
}

impl Display for Place<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Key(Self::Root, key) => write!(formatter, "{key:.MAX_KEY_SHOWN$}"),
            Self::Key(parent, key) => write!(formatter, "{parent}.{key:.MAX_KEY_SHOWN$}"),
            Self::Index(parent, index) => write!(formatter, "{parent}[{index}]"),
        }
    }
}

/// Fills one field, item or entry.
pub struct Decoder<'a> {
    /// Every value that the document gives for it: none if its key is missing, and several if its
    /// key is repeated. Go decodes each of them in turn into the same variable.
    values: Vec<Node<'a>>,
    place: Place<'a>,
    state: &'a DocumentState,
}

impl<'a> Decoder<'a> {
    /// Fills a `T` from a whole document.
    pub fn decode<T: DeserializeOwned>(
        root: Node<'a>,
        state: &'a DocumentState,
    ) -> Result<T, Error> {
        T::deserialize(Self {
            values: vec![state.open(root)?],
            place: Place::Root,
            state,
        })
    }

    /// Returns the last value that is not null. In Go, null leaves a string, a number or a boolean
    /// as it was.
    fn last_scalar(self) -> Option<Node<'a>> {
        self.values
            .into_iter()
            .rfind(|value| !matches!(value, Node::Null))
    }

    /// Drops the last null and every value before it. In Go, null empties a pointer, a list or a
    /// map.
    fn forget_up_to_last_null(&mut self) {
        let last_null = self
            .values
            .iter()
            .rposition(|value| matches!(value, Node::Null));
        if let Some(position) = last_null {
            self.values.drain(..=position);
        }
    }

    fn string(self) -> Result<String, Error> {
        match self.last_scalar() {
            None => Ok(String::new()),
            Some(Node::String(text) | Node::Scalar(text)) => Ok(text),
            Some(other) => Err(Error::wrong_type("a string", other.kind())),
        }
    }

    /// Takes the values, which must be objects or null, and returns all their entries in order.
    fn take_entries(&mut self) -> Result<Vec<(String, Node<'a>)>, Error> {
        let mut all = Vec::new();
        for value in std::mem::take(&mut self.values) {
            match value {
                Node::Null => {}
                Node::Map(entries) => all.extend(entries),
                other => return Err(Error::wrong_type("an object", other.kind())),
            }
        }
        Ok(all)
    }

    /// Decodes the values of a key or an item of this value.
    fn decode_child<'de, S: DeserializeSeed<'de>>(
        &self,
        place: Place,
        values: Vec<Node>,
        seed: S,
    ) -> Result<S::Value, Error> {
        if place.depth() > MAX_DEPTH {
            return Err(Error::custom(format_args!(
                "it is nested more than {MAX_DEPTH} deep"
            )));
        }

        let values = values
            .into_iter()
            .map(|value| self.state.open(value))
            .collect::<Result<_, _>>()?;
        let child = Decoder {
            values,
            place,
            state: self.state,
        };
        seed.deserialize(child).map_err(|error| error.at(place))
    }

    fn visit_entries<'de, V: Visitor<'de>>(
        self,
        entries: Vec<(String, Vec<Node<'a>>)>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(Entries {
            parent: self,
            entries: entries.into_iter(),
            current: Default::default(),
        })
    }
}

/// Returns the index of the field that Go fills from `key`. An exact match is preferred.
fn find_field(fields: &[&str], key: &str) -> Option<usize> {
    let exact = fields.iter().position(|name| *name == key);
    exact.or_else(|| fields.iter().position(|name| folds_to(key, name)))
}

/// Returns whether `key` matches the field `name` when case is ignored, as Go ignores it. Unicode
/// folds the Kelvin sign to `k`, and the long s to `s`.
fn folds_to(key: &str, name: &str) -> bool {
    let fold = |letter: char| match letter {
        '\u{212a}' => 'k',
        '\u{17f}' => 's',
        other => other.to_ascii_lowercase(),
    };
    key.chars().map(fold).eq(name.chars().map(fold))
}

fn visit_integer<'de, V: Visitor<'de>>(number: i128, visitor: V) -> Result<V::Value, Error> {
    if let Ok(number) = u64::try_from(number) {
        visitor.visit_u64(number)
    } else if let Ok(number) = i64::try_from(number) {
        visitor.visit_i64(number)
    } else {
        Err(Error::custom("the number is out of range"))
    }
}

/// Implements each of the listed methods by calling `$target`.
macro_rules! forward {
    ($($method:ident)* => $target:ident) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        })*
    };
}

impl<'de> Deserializer<'de> for Decoder<'_> {
    type Error = Error;

    forward!(deserialize_i8 deserialize_i16 deserialize_i32 => deserialize_i64);
    forward!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 => deserialize_i64);
    forward!(deserialize_f32 => deserialize_f64);
    forward!(deserialize_char deserialize_str deserialize_identifier => deserialize_string);
    forward!(deserialize_bytes deserialize_byte_buf => deserialize_string);
    forward!(deserialize_unit => deserialize_ignored_any);

    /// Go's `any` takes the last value, and merges nothing.
    fn deserialize_any<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let last = self.values.pop().unwrap_or(Node::Null);
        self.values = vec![last];
        match &self.values[0] {
            Node::Null | Node::Json(_) => visitor.visit_unit(),
            Node::Bool(value) => visitor.visit_bool(*value),
            Node::Number(text) if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() => {
                self.deserialize_i64(visitor)
            }
            Node::Number(_) => self.deserialize_f64(visitor),
            Node::String(_) | Node::Scalar(_) => self.deserialize_string(visitor),
            Node::List(_) => self.deserialize_seq(visitor),
            Node::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = self.last_scalar().unwrap_or(Node::Bool(false));
        let boolean = match &value {
            Node::Bool(boolean) => Some(*boolean),
            Node::Scalar(text) => yaml::to_bool(text),
            _ => None,
        };
        match boolean {
            Some(boolean) => visitor.visit_bool(boolean),
            None => Err(Error::wrong_type("a boolean", value.kind())),
        }
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(value) = self.last_scalar() else {
            return visitor.visit_u64(0);
        };
        let number = match &value {
            Node::Number(text) => text.parse().ok(),
            Node::Scalar(text) => yaml::to_integer(text),
            _ => None,
        };
        match number {
            Some(number) => visit_integer(number, visitor),
            None => Err(Error::wrong_type("an integer", value.kind())),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(value) = self.last_scalar() else {
            return visitor.visit_f64(0.0);
        };
        let number = match &value {
            Node::Number(text) | Node::Scalar(text) => text.parse::<f64>().ok(),
            _ => None,
        };
        match number {
            Some(number) if number.is_finite() => visitor.visit_f64(number),
            _ => Err(Error::wrong_type("a number of 64 bits", value.kind())),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.string()?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.string()?.into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.forget_up_to_last_null();
        if self.values.is_empty() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    /// If a list is repeated, Go decodes each one's items over those of the earlier ones. The
    /// result has the length of the last.
    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.forget_up_to_last_null();

        let mut items: Vec<Vec<Node>> = Vec::new();
        let mut length = 0;
        for value in std::mem::take(&mut self.values) {
            let Node::List(list) = value else {
                return Err(Error::wrong_type("a list", value.kind()));
            };
            length = list.len();
            if list.is_empty() {
                items.clear();
            }
            for (index, item) in list.into_iter().enumerate() {
                match items.get_mut(index) {
                    Some(earlier) => earlier.push(item),
                    None => items.push(vec![item]),
                }
            }
        }
        items.truncate(length);

        visitor.visit_seq(Items {
            parent: self,
            items: items.into_iter().enumerate(),
        })
    }

    /// A map's keys match exactly, and a repeated key replaces the whole of the earlier value.
    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        self.forget_up_to_last_null();
        let mut entries: Vec<(String, Vec<Node>)> = Vec::new();
        let mut positions = HashMap::new();
        for (key, value) in self.take_entries()? {
            let position = *positions.entry(key.clone()).or_insert(entries.len());
            if let Some((_, earlier)) = entries.get_mut(position) {
                record_key(&self.state.repeated_keys, &Place::Key(&self.place, &key));
                *earlier = vec![value];
            } else {
                entries.push((key, vec![value]));
            }
        }
        self.visit_entries(entries, visitor)
    }

    /// Every field is visited, so that a missing one gets its zero value. Unknown keys follow the
    /// fields, so that a struct with `deny_unknown_fields` can reject them.
    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut entries: Vec<(String, Vec<Node>)> = fields
            .iter()
            .map(|name| (name.to_string(), Vec::new()))
            .collect();
        for (key, value) in self.take_entries()? {
            let Some(field) = find_field(fields, &key) else {
                record_key(&self.state.unknown_keys, &Place::Key(&self.place, &key));
                entries.push((key, Vec::new()));
                continue;
            };
            let (name, values) = &mut entries[field];
            if values.len() == 1 {
                record_key(&self.state.repeated_keys, &Place::Key(&self.place, name));
            }
            values.push(value);
        }
        self.visit_entries(entries, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }
}

/// Hands the items of a list to serde.
struct Items<'a> {
    parent: Decoder<'a>,
    items: std::iter::Enumerate<std::vec::IntoIter<Vec<Node<'a>>>>,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some((index, values)) = self.items.next() else {
            return Ok(None);
        };
        let place = Place::Index(&self.parent.place, index);
        self.parent.decode_child(place, values, seed).map(Some)
    }
}

/// Hands the keys and values of a map or a struct to serde.
struct Entries<'a> {
    parent: Decoder<'a>,
    entries: std::vec::IntoIter<(String, Vec<Node<'a>>)>,
    /// The entry whose key was handed out last.
    current: (String, Vec<Node<'a>>),
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(entry) = self.entries.next() else {
            return Ok(None);
        };
        self.current = entry;
        seed.deserialize(self.current.0.as_str().into_deserializer())
            .map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let (key, values) = std::mem::take(&mut self.current);
        let place = Place::Key(&self.parent.place, &key);
        self.parent.decode_child(place, values, seed)
    }
}
