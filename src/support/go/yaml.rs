//! Parses YAML, and interprets its scalars as Go does.
//!
//! yaml_serde gives a scalar's own text only to a caller who asks for a string, and `1.10` must
//! stay `1.10` as a name. So a document is read twice: first for its shape, and then for the text
//! of each scalar.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result};
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, IgnoredAny, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};

use super::node::Node;

const MERGE_KEY: &str = "<<";

/// Parses the first document in `text`.
pub fn parse(text: &str) -> Result<Node<'static>> {
    let first_document = || {
        yaml_serde::Deserializer::from_str(text)
            .next()
            .context("it is empty")
    };
    let shape = first_document()?.deserialize_any(ShapeVisitor)?;
    Ok(shape.deserialize(first_document()?)?)
}

/// Interprets a scalar as a boolean. For a boolean field, Go also accepts the words of YAML 1.1.
pub fn to_bool(scalar: &str) -> Option<bool> {
    match scalar.to_ascii_lowercase().as_str() {
        "true" | "y" | "yes" | "on" => Some(true),
        "false" | "n" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Interprets a scalar as an integer in Go's notation, which allows `_` between digits and is octal
/// after a leading zero.
pub fn to_integer(scalar: &str) -> Option<i128> {
    let text = scalar.replace('_', "").to_ascii_lowercase();
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if let Ok(number) = u64::from_str_radix(digits, radix) {
        return Some(sign * i128::from(number));
    }

    // Go also accepts a float, and cuts its fraction off.
    let whole = text.parse::<f64>().ok()?.trunc();
    whole.to_string().parse().ok()
}

/// The structure of a value, without the text of its keys and scalars.
enum Shape {
    Null,
    Scalar,
    List(Vec<Shape>),
    /// The shapes of the values.
    Map(Vec<Shape>),
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeVisitor)
    }
}

/// The first reading, which finds a document's shape.
struct ShapeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Shape, E> {
            Ok(Shape::Scalar)
        })*
    };
}

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Shape;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    visit_scalars!(visit_bool(bool), visit_str(&str), visit_f64(f64));
    visit_scalars!(
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128)
    );

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Null)
    }

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Null)
    }

    /// Visits a value with a tag of its own, such as `!gpu`. Go ignores the tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<Shape, A::Error> {
        let (IgnoredAny, value) = tagged.variant()?;
        value.newtype_variant()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some(shape) = list.next_element()? {
            shapes.push(shape);
        }
        Ok(Shape::List(shapes))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some((IgnoredAny, shape)) = map.next_entry()? {
            shapes.push(shape);
        }
        Ok(Shape::Map(shapes))
    }
}

/// The second reading, which uses the shape to ask for each scalar as a string.
impl<'de> DeserializeSeed<'de> for Shape {
    type Value = Node<'static>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        match self {
            Self::Null => IgnoredAny::deserialize(deserializer).map(|_| Node::Null),
            Self::Scalar => String::deserialize(deserializer).map(Node::Scalar),
            Self::List(shapes) => deserializer.deserialize_seq(ContentsVisitor(shapes)),
            Self::Map(shapes) => deserializer.deserialize_map(ContentsVisitor(shapes)),
        }
    }
}

/// Reads a list or a map whose values have these shapes.
struct ContentsVisitor(Vec<Shape>);

impl<'de> Visitor<'de> for ContentsVisitor {
    type Value = Node<'static>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        for shape in self.0 {
            items.extend(list.next_element_seed(shape)?);
        }
        // Go leaves a null out of a list.
        items.retain(|item| !matches!(item, Node::Null));
        Ok(Node::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        let mut to_merge = Vec::new();
        for shape in self.0 {
            let key: String = map.next_key()?.unwrap_or_default();
            match map.next_value_seed(shape)? {
                Node::List(maps) if key == MERGE_KEY => to_merge.extend(maps),
                value if key == MERGE_KEY => to_merge.push(value),
                value => entries.push((key, value)),
            }
        }
        merge(&mut entries, to_merge)?;
        Ok(Node::Map(entries))
    }
}

/// Adds the entries of `maps`, which a merge key named. The keys already in `entries` win, and then
/// those of the earlier maps.
fn merge<'a, E: Error>(
    entries: &mut Vec<(String, Node<'a>)>,
    maps: Vec<Node<'a>>,
) -> Result<(), E> {
    let mut keys: HashSet<String> = entries.iter().map(|(key, _)| key.clone()).collect();
    for map in maps {
        let Node::Map(map_entries) = map else {
            return Err(E::custom("<< needs a map or a list of maps"));
        };
        for (key, value) in map_entries {
            if keys.insert(key.clone()) {
                entries.push((key, value));
            }
        }
    }
    Ok(())
}
