//! Tests that knowing the digests of a private layer is not enough to get it.

use lab::api::AuthConfig;
use lab::image::{Compression, Image, Layer};
use lab::load::pulls::{blob_digest, start_registry};
use lab::node::assert_refused;
use lab::registry::{Registry, Response};
use lab::runtime::CERTS_DIR;
use lab::shell::write;
use lab::{Code, Init, Node, in_node, sh};

/// `ada:secret` in base64.
const ADAS_LOGIN: &str = "YWRhOnNlY3JldA==";

fn ada() -> Option<AuthConfig> {
    Some(AuthConfig {
        auth: ADAS_LOGIN.into(),
        ..Default::default()
    })
}

fn base() -> Image {
    Image::empty().layer(Layer::default().file("secret", "private"))
}

fn on_base(mark: &str) -> Image {
    base().layer(Layer::default().file("mark", mark))
}

/// Lets only ada into the repositories below `ada/`. No other repository has the base's blob.
fn guard(registry: &Registry) {
    let secret = blob_digest(&base(), 0);
    registry.filter_responses(move |request, response| {
        let is_ada = request.headers.get("authorization") == Some(&format!("Basic {ADAS_LOGIN}"));
        match request.path == "/v2/" || request.path.starts_with("/v2/ada/") {
            true if !is_ada => Response::new(401, "").header("WWW-Authenticate", "Basic realm=lab"),
            false if request.path.contains(&secret) => Response::new(404, ""),
            _ => response,
        }
    });
}

/// Returns the methods of the requests for the base's blob since the last call.
fn base_requests(registry: &Registry) -> Vec<String> {
    let blob = blob_digest(&base(), 0);
    let mut requests = registry.take_requests();
    requests.retain(|request| request.path.contains(&blob));
    requests.into_iter().map(|request| request.method).collect()
}

/// Has ada pull her image, and returns her registry.
fn pull_private_image(node: &Node) -> Registry {
    let registry = Registry::start();
    let hosts = format!(
        "server = 'http://{}'\nforward_credentials = true",
        registry.host
    );
    write(format!("{CERTS_DIR}/private.example/hosts.toml"), hosts);
    guard(&registry);
    registry.push("ada/app:1", &on_base("1"));
    node.try_pull("private.example/ada/app:1", ada()).unwrap();
    assert_eq!(base_requests(&registry), ["GET"]);
    registry
}

/// Asserts that no image of a stranger's gets the base.
fn assert_strangers_are_refused(node: &Node, private: &Registry) {
    // The stranger has a repository on the same registry.
    private.push("eve/app:1", &on_base("stolen"));
    let stolen = node.try_pull("private.example/eve/app:1", None);
    assert_refused(stolen, Code::NotFound, &["404 Not Found"]);

    // A blob that the registry does grant is labelled with the base's diff ID.
    let diff_id = blob_digest(&base(), 0);
    let other_bytes = Layer::default().file("other", "").finish();
    private.push(
        "eve/app:2",
        &Image::empty().blob(diff_id.clone(), Compression::None, other_bytes),
    );
    let mislabelled = node.try_pull("private.example/eve/app:2", None);
    assert_refused(
        mislabelled,
        Code::DataLoss,
        &["verify the unpacked content"],
    );

    // The stranger's own registry says that it has the blob.
    let own = start_registry("eve.example");
    own.push("ada/app:1", &on_base("1"));
    own.filter_responses(move |request, response| {
        if request.method == "GET" && request.path.contains(&diff_id) {
            return Response::new(404, "");
        }
        response
    });
    assert_refused(
        node.try_pull("eve.example/ada/app:1", None),
        Code::NotFound,
        &["404 Not Found"],
    );
}

#[test]
fn a_private_layer_goes_only_to_pulls_that_its_registry_grants_it_to() {
    in_node(Init::Systemd, |node| {
        let private = pull_private_image(node);
        assert_strangers_are_refused(node, &private);
        node.restart_daemon(&[]);
        assert_strangers_are_refused(node, &private);

        base_requests(&private);
        private.push("ada/other:1", &on_base("2"));
        node.try_pull("private.example/ada/other:1", ada()).unwrap();
        assert_eq!(base_requests(&private), ["HEAD"]);
    });
}

#[test]
fn a_layer_that_was_supplied_without_a_login_is_shared_from_then_on() {
    in_node(Init::Systemd, |node| {
        pull_private_image(node);
        node.publish("lab/first:latest", &on_base("first"));
        assert_eq!(base_requests(&node.registry), ["GET"]);
        assert_eq!(sh("find /var/lib/nacelle -name secret | wc -l"), "1");

        node.restart_daemon(&[]);
        node.publish("elsewhere/second:latest", &on_base("second"));
        assert_eq!(base_requests(&node.registry), [""; 0]);
    });
}

#[test]
fn an_imported_layer_goes_only_to_the_repository_of_its_image() {
    in_node(Init::Systemd, |node| {
        let private = pull_private_image(node);
        node.remove_image("private.example/ada/app:1");
        sh(&format!(
            "skopeo copy --quiet --insecure-policy --src-tls-verify=false --src-creds ada:secret \
             docker://{}/ada/app:1 docker-archive:/var/app.tar:private.example/ada/app:1",
            private.host
        ));
        lab::cli::stdout_of("nacelle image import /var/app.tar");
        assert_strangers_are_refused(node, &private);

        base_requests(&private);
        private.push("ada/app:2", &on_base("2"));
        node.try_pull("private.example/ada/app:2", ada()).unwrap();
        assert_eq!(base_requests(&private), [""; 0]);
    });
}

#[test]
fn a_login_in_a_mirrors_url_makes_its_layers_private() {
    in_node(Init::Systemd, |node| {
        let private = Registry::start();
        guard(&private);
        private.push("ada/app:1", &on_base("1"));
        let hosts = format!("{CERTS_DIR}/private.example/hosts.toml");
        write(
            &hosts,
            format!("server = 'http://ada:secret@{}'", private.host),
        );
        node.pull("private.example/ada/app:1");

        write(&hosts, format!("server = 'http://{}'", private.host));
        assert_strangers_are_refused(node, &private);
    });
}

#[test]
fn a_chain_id_is_not_taken_for_the_digest_of_a_lowest_layer() {
    in_node(Init::Systemd, |node| {
        let lower = on_base("1");
        let chain = format!("{} {}", blob_digest(&lower, 0), blob_digest(&lower, 1));
        let top = || Layer::default().file(".wh.secret", "");
        let forged = Image::empty()
            .archive(chain.into_bytes(), Compression::None)
            .layer(top());
        node.registry.push("eve/forged:latest", &forged);

        // Without the lower layers, the forged one would take their name. With them, the top layer
        // would be unpacked over only one of the two.
        node.try_pull("eve/forged", None).unwrap_err();
        node.publish("lab/lower:latest", &lower);
        node.try_pull("eve/forged", None).unwrap_err();
        node.restart_daemon(&[]);
        node.try_pull("eve/forged", None).unwrap_err();

        node.publish("lab/whole:latest", &lower.layer(top()));
        assert_eq!(
            sh("find /var/lib/nacelle -name secret -type c | wc -l"),
            "1"
        );
    });
}
