//! The tree that each format's parser produces.

/// A value in a document, whatever the document's format.
#[derive(Clone)]
pub enum Node<'a> {
    Null,
    Bool(bool),
    /// A number in decimal, as JSON writes it.
    Number(String),
    String(String),
    /// A YAML scalar. The field's type decides whether it is a string, a number or a boolean.
    Scalar(String),
    List(Vec<Node<'a>>),
    Map(Vec<(String, Node<'a>)>),
    /// The text of a valid JSON value. It is parsed only if a field wants it, so an unknown key
    /// costs no memory.
    Json(&'a str),
}

impl Node<'_> {
    /// Returns the words for this kind of value in an error message.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) | Self::Scalar(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "an object",
            Self::Json(_) => "a value",
        }
    }
}
