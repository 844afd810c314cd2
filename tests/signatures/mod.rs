//! Tests the signature policy. The real cosign signs the images in Debian's registry, and nacelle's
//! verdicts are compared with cosign's and skopeo's.

mod apps;
mod formats;
mod policy;

use lab::image::{Image, Layer};
use lab::runtime::CERTS_DIR;
use lab::shell::{try_sh, until, write};
use lab::{Code, Node, Status, sh};
use serde_json::{Value, json};

const HOST: &str = "127.0.0.1:5000";
const POLICY: &str = "/etc/nacelle/policy.json";
/// The flags with which cosign signs in each format, without any outside service.
const BUNDLE: &str = "--use-signing-config=false --tlog-upload=false";
const LEGACY: &str = "--use-signing-config=false --tlog-upload=false --new-bundle-format=false";

/// Starts the real registry, makes the keys `ours` and `theirs`, and gives the daemon a policy that
/// accepts anything.
fn set_up(node: &mut Node) {
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "/var/registry"}},
        "http": {"addr": HOST},
    });
    write("/run/registry.json", config.to_string());
    sh("systemd-run --quiet --unit registry docker-registry serve /run/registry.json");
    write(
        format!("{CERTS_DIR}/{HOST}/hosts.toml"),
        format!("server = 'http://{HOST}'"),
    );
    write(
        "/run/registries.d/all.yaml",
        "default-docker: {use-sigstore-attachments: true}",
    );

    sh("mkdir /run/keys");
    for key in ["ours", "theirs"] {
        cosign(&format!("generate-key-pair --output-key-prefix {key}")).unwrap();
    }
    set_policy(json!({"default": [{"type": "insecureAcceptAnything"}]}));
    node.restart_daemon(&["--signature-policy", POLICY]);
    until("the registry serves", || {
        try_sh(&format!("curl -sf {HOST}/v2/"))
    });
}

fn cosign(arguments: &str) -> Result<String, String> {
    try_sh(&format!(
        "cd /run/keys; HOME=/run/keys COSIGN_PASSWORD= cosign {arguments}"
    ))
}

/// Copies an image from the lab's registry to the real one, with all of its platforms. Returns its
/// name there.
fn copy(node: &Node, from: &str, to: &str) -> String {
    sh(&format!(
        "newer-skopeo copy --quiet --all --preserve-digests --insecure-policy --src-tls-verify=false \
         --dest-tls-verify=false docker://{}/{from} docker://{HOST}/{to}",
        node.registry.host
    ));
    format!("{HOST}/{to}")
}

/// Pushes an image of its own as `lab/REPOSITORY:v1`, and returns its name.
fn push(node: &Node, repository: &str) -> String {
    let name = format!("lab/{repository}:v1");
    let image = Image::busybox().layer(Layer::default().file("mark", repository));
    node.registry.push(&name, &image);
    copy(node, &name, &name)
}

fn sign(name: &str, key: &str, flags: &str) {
    cosign(&format!("sign --yes --key {key}.key {flags} {name}")).unwrap();
}

fn digest_of(name: &str) -> String {
    sh(&format!(
        "echo sha256:$(newer-skopeo inspect --raw --tls-verify=false docker://{name} | sha256sum | cut -c 1-64)"
    ))
}

fn set_policy(policy: Value) {
    write(POLICY, policy.to_string());
}

/// Returns the requirement of a signature by `key` for the image's repository.
fn signed_by(key: &str) -> Value {
    json!({
        "type": "sigstoreSigned",
        "keyPath": format!("/run/keys/{key}.pub"),
        "signedIdentity": {"type": "matchRepository"},
    })
}

/// Sets a policy that has these requirements for the real registry, and rejects all others.
fn require(requirements: &[Value]) {
    set_policy(
        json!({"default": [{"type": "reject"}], "transports": {"docker": {HOST: requirements}}}),
    );
}

fn skopeo_accepts(name: &str) -> bool {
    let copy = format!(
        "newer-skopeo --policy {POLICY} --registries.d /run/registries.d copy --quiet \
         --remove-signatures --src-tls-verify=false docker://{name} dir:/var/copy"
    );
    try_sh(&copy).is_ok()
}

fn cosign_accepts(name: &str, key: &str) -> bool {
    cosign(&format!(
        "verify --insecure-ignore-tlog --key {key}.pub {name}"
    ))
    .is_ok()
}

/// Asserts that a call has failed in the way that kubelet shows as `SignatureValidationFailed`.
#[track_caller]
fn assert_untrusted(outcome: Result<String, Status>, phrase: &str) {
    let status = outcome.unwrap_err();
    assert!(
        status.message().starts_with("SignatureValidationFailed: "),
        "{status}"
    );
    lab::node::assert_refused::<()>(Err(status), Code::Unknown, &[phrase]);
}
