//! Tests that documents are read as Go reads them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sample {
    user: String,
    file_mode: u32,
    kept: bool,
    limit: Option<i64>,
    args: Vec<String>,
    labels: BTreeMap<String, String>,
    inner: Inner,
    items: Vec<Inner>,
    raw: Value,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
struct Inner {
    a: String,
    b: String,
}

fn inner(a: &str, b: &str) -> Inner {
    Inner {
        a: a.into(),
        b: b.into(),
    }
}

fn from_json(text: &str) -> Sample {
    json("x.json", text.as_bytes()).unwrap()
}

fn error_of(text: &str) -> String {
    format!(
        "{:#}",
        json::<Sample>("x.json", text.as_bytes()).unwrap_err()
    )
}

#[test]
fn keys_match_in_any_case_but_a_maps_keys_are_exact() {
    let sample = from_json(
        "\u{feff} {\"U\u{17f}ER\": \"1\", \"\u{212a}ept\": true, \
         \"Labels\": {\"a\": \"\", \"A\": \"\"}}\n",
    );
    assert_eq!(
        (sample.user.as_str(), sample.kept, sample.labels.len()),
        ("1", true, 2)
    );
}

#[test]
fn null_and_missing_are_the_zero_value() {
    for text in [
        "{}",
        "null",
        r#"{"user":null,"fileMode":null,"args":null,"labels":null,"inner":null,"limit":null}"#,
    ] {
        assert_eq!(from_json(text), Sample::default());
    }
    let sample = from_json(r#"{"args": ["a", null], "items": [null], "labels": {"a": null}}"#);
    assert_eq!(sample.args, ["a", ""]);
    assert_eq!(
        (sample.items, sample.labels["a"].as_str()),
        (vec![Inner::default()], "")
    );
}

#[test]
fn a_repeated_key_is_decoded_over_the_earlier_value() {
    let sample = from_json(
        r#"{"user": "0", "User": "1", "user": null, "limit": 1, "limit": null,
            "args": ["a", "b"], "args": ["c"], "inner": {"a": "1"}, "inner": {"b": "2"},
            "items": [{"a": "1"}], "items": [{"b": "2"}],
            "labels": {"a": "1"}, "labels": {"b": "2"}, "raw": {"a": 1}, "raw": {"b": 2}}"#,
    );
    assert_eq!(
        (sample.user.as_str(), sample.limit, sample.args),
        ("1", None, vec!["c".to_owned()])
    );
    assert_eq!(
        (sample.inner, sample.items),
        (inner("1", "2"), vec![inner("1", "2")])
    );
    assert_eq!((sample.labels.len(), sample.raw), (2, json!({"b": 2})));
}

#[test]
fn repeated_and_unknown_keys_are_found_with_their_paths() {
    let state = DocumentState::default();
    let root = json::parse(r#"{"user": "0", "USER": "1", "items": [{}, {"c": 1}]}"#).unwrap();
    Decoder::decode::<Sample>(root, &state).unwrap();
    assert_eq!(state.repeated_keys.take(), ["user"]);
    assert_eq!(state.unknown_keys.take(), ["items[1].c"]);
}

#[test]
fn broken_text_is_replaced() {
    let sample: Sample = json(
        "x",
        b"{\"user\": \"a\xe2\x82b\\ud800\\u0041\\ud83d\\ude00\\n\\\\\\\"\"}",
    )
    .unwrap();
    assert_eq!(sample.user, "a\u{fffd}\u{fffd}b\u{fffd}A\u{1f600}\n\\\"");
}

#[test]
fn an_unknown_key_may_hold_anything() {
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    assert_eq!(
        from_json(&format!(
            r#"{{"x": 1e999, "y": {deep}, "\udc00": 1, "user": "1"}}"#
        ))
        .user,
        "1"
    );
    assert!(
        error_of(&format!(r#"{{"raw": {deep}}}"#)).ends_with("it is nested more than 128 deep")
    );
}

#[test]
fn only_so_many_values_are_read() {
    let many = "null,".repeat(250_000) + "null";
    assert!(
        error_of(&format!(r#"{{"args": [{many}]}}"#)).ends_with("more than 250000 keys and values")
    );
    assert_eq!(
        from_json(&format!(r#"{{"unknown": [{many}]}}"#)),
        Sample::default()
    );
}

#[test]
fn an_error_names_the_file_and_the_key_but_not_the_value() {
    assert_eq!(
        error_of(r#"{"items": [{"a": 7}]}"#),
        "read x.json: items[0].a: expected a string, found a number"
    );
    assert_eq!(
        error_of(r#"{"args": "secret"}"#),
        "read x.json: args: expected a list, found a string"
    );
    assert!(error_of(r#"{"fileMode": 1.0}"#).contains("fileMode: expected an integer"));
    assert!(error_of(r#"{"fileMode": -1}"#).contains("fileMode: "));
    assert!(error_of("{} x").contains("line 1 column 4"));
}

#[test]
fn raw_json_is_untouched() {
    let raw = json!({"Type": "a", "type": null, "n": [u64::MAX, -1, 0.5, {}, []]});
    assert_eq!(from_json(&json!({"raw": raw}).to_string()).raw, raw);
    assert_eq!(
        Reader::new("x")
            .json_value::<Inner>(&json!({"A": "1"}))
            .unwrap(),
        inner("1", "")
    );
}

#[test]
fn a_stream_gives_its_first_value() {
    assert_eq!(
        Reader::new("x")
            .first_json::<Inner>(br#" {"a": "1"} junk"#)
            .unwrap(),
        inner("1", "")
    );
    assert_eq!(
        Reader::new("x").first_json::<Inner>(b"\n").unwrap(),
        Inner::default()
    );
}

#[test]
fn yaml_scalars_take_the_type_of_their_field() {
    let text = "user: 1.10\nfileMode: 0660\nkept: yes\nlimit: -0x1_0\n\
                args: [0, true, ~, '~', !x y]\nlabels:\n---\nuser: b";
    let sample: Sample = Reader::new("x").yaml(text.as_bytes()).unwrap();
    assert_eq!(
        (
            sample.user.as_str(),
            sample.file_mode,
            sample.kept,
            sample.limit
        ),
        ("1.10", 0o660, true, Some(-16))
    );
    assert_eq!(sample.args, ["0", "true", "~", "y"]);
}

#[test]
fn yaml_anchors_and_merge_keys_are_followed() {
    let text =
        "inner: &one {a: 1, b: 2}\nitems:\n- *one\n- {b: 3, <<: *one}\n- <<: [{a: 4}, *one]\n";
    let sample: Sample = Reader::new("x").yaml(text.as_bytes()).unwrap();
    assert_eq!(
        sample.items,
        [inner("1", "2"), inner("1", "3"), inner("4", "2")]
    );
}

#[test]
fn toml_tables_keep_their_order() {
    #[derive(Debug, Deserialize)]
    struct Hosts {
        host: Ordered<Inner>,
    }
    let read = |text: &str| Reader::new("hosts.toml").toml::<Hosts>(text.as_bytes());
    let hosts = read("stray = 1\n[host.z]\nA = '1'\n[host.a]\n").unwrap();
    assert_eq!(
        hosts.host.0,
        [("z".into(), inner("1", "")), ("a".into(), inner("", ""))]
    );
    let error = format!("{:#}", read("[host.z]\na = 1").unwrap_err());
    assert_eq!(
        error,
        "read hosts.toml: host.z.a: expected a string, found a number"
    );
}
