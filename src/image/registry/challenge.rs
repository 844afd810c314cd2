//! Parses the `WWW-Authenticate` headers of a 401 response.

use std::collections::HashMap;

use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};

/// A server's demand for a token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BearerChallenge {
    /// The token server's URL.
    pub realm: String,
    /// The name by which the token server knows the registry.
    pub service: String,
    /// The permissions that the token must grant.
    pub scopes: Vec<String>,
    /// Why the token that was sent was rejected. It is empty if the server gave no reason.
    pub error: String,
}

/// Returns the first bearer challenge, which is preferred to any other kind.
pub fn bearer(headers: &HeaderMap) -> Option<BearerChallenge> {
    headers
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .find_map(|value| parse(&String::from_utf8_lossy(value.as_bytes())))
}

/// Parses a header such as `Bearer key="value", key=value`.
fn parse(header: &str) -> Option<BearerChallenge> {
    let mut parameters = bearer_parameters(header)?;
    let mut take = |key| parameters.remove(key).unwrap_or_default();
    Some(BearerChallenge {
        realm: take("realm"),
        service: take("service"),
        scopes: take("scope").split_whitespace().map(String::from).collect(),
        error: take("error"),
    })
}

/// Returns the parameters of the header's bearer challenge, with their keys in lower case. The
/// header may hold other challenges before or after that one.
fn bearer_parameters(header: &str) -> Option<HashMap<String, String>> {
    let mut parameters: Option<HashMap<String, String>> = None;
    let mut rest = header;
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if rest.is_empty() {
            break;
        }

        let word_end = rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len());
        let (word, after) = rest.split_at(word_end);
        if let Some(after) = after.trim_start().strip_prefix('=') {
            let (value, after) = take_value(after.trim_start());
            if let Some(parameters) = &mut parameters {
                parameters.insert(word.to_ascii_lowercase(), value);
            }
            rest = after;
            continue;
        }

        // A word with no value is the scheme of the next challenge.
        if parameters.is_some() {
            break;
        }
        if word.eq_ignore_ascii_case("bearer") {
            parameters = Some(HashMap::new());
        }
        rest = after;
    }
    parameters
}

/// Returns the value at the start of `text`, and what follows it. Within quotes, a backslash
/// escapes the next character.
fn take_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return (value.trim_end().into(), rest);
    };

    let mut value = String::new();
    let mut letters = quoted.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '"' => break,
            '\\' => value.extend(letters.next()),
            _ => value.push(letter),
        }
    }
    (value, letters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_value_may_hold_commas_equals_signs_and_escapes() {
        let header = concat!(
            r#"Bearer Realm="https:\/\/a/t?x=1", service=reg ,"#,
            r#"scope="repository:a:pull,push b",error="\"""#,
        );
        let expected = BearerChallenge {
            realm: "https://a/t?x=1".into(),
            service: "reg".into(),
            scopes: vec!["repository:a:pull,push".into(), "b".into()],
            error: "\"".into(),
        };
        assert_eq!(parse(header), Some(expected));
    }

    #[test]
    fn other_challenges_in_the_same_header_are_skipped() {
        for header in [
            r#"Basic realm="x", BEARER realm="t""#,
            "bearer\trealm=t, Basic realm=x",
        ] {
            assert_eq!(parse(header).unwrap().realm, "t", "{header}");
        }
        for header in [
            "",
            "=",
            r#"Basic realm="Bearer realm=t""#,
            "Negotiate abc==",
        ] {
            assert_eq!(parse(header), None, "{header}");
        }
    }
}
