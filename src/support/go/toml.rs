//! Parses TOML.

use std::path::Path;

use anyhow::Result;
use toml::Value;

use super::node::Node;
use crate::support::text;

/// Parses a whole document. `name` says in a syntax error where it is from.
pub fn parse(name: &str, text: &str) -> Result<Node<'static>> {
    let table = text::parse_toml(Path::new(name), text)?;
    Ok(to_node(Value::Table(table)))
}

fn to_node(value: Value) -> Node<'static> {
    match value {
        Value::Boolean(value) => Node::Bool(value),
        Value::Integer(number) => Node::Number(number.to_string()),
        Value::Float(number) => Node::Number(format!("{number:?}")),
        Value::String(text) => Node::String(text),
        Value::Datetime(time) => Node::String(time.to_string()),
        Value::Array(items) => Node::List(items.into_iter().map(to_node).collect()),
        Value::Table(table) => Node::Map(
            table
                .into_iter()
                .map(|(key, value)| (key, to_node(value)))
                .collect(),
        ),
    }
}
