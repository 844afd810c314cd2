//! Tests TLS, logins and mirrors. Debian's `docker-registry` is the real registry here, and the
//! lab's own registry injects the faults.

use lab::api::AuthConfig;
use lab::image::{Image, Layer};
use lab::node::assert_refused;
use lab::registry::{Registry, Response};
use lab::request::app;
use lab::runtime::CERTS_DIR;
use lab::shell::{try_sh, until, write};
use lab::{Code, Init, Node, in_node, sh};
use serde_json::json;

/// The address of the real registry.
const HOST: &str = "192.0.2.2:5443";
const IMAGE: &str = "192.0.2.2:5443/team/app:1";

/// Returns the login of the user `ada`, with this password.
fn login(password: &str) -> Option<AuthConfig> {
    Some(AuthConfig {
        username: "ada".into(),
        password: password.into(),
        ..Default::default()
    })
}

/// Makes `/run/tls/{ca,server,client}.{crt,key}`.
fn make_certificates() {
    sh("mkdir /run/tls; cd /run/tls
        new() { openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=$1 -keyout $1.key \
        -out $1.crt \"${@:2}\" 2>/dev/null; }
        new ca
        for name in server client; do
          new $name -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:192.0.2.2 \
          -addext basicConstraints=CA:FALSE
        done");
}

/// Starts the real registry with these `auth` and `tls` settings, and pushes busybox to it as
/// [`IMAGE`], in Docker's format.
fn start_real_registry(node: &Node, auth: serde_json::Value, tls: serde_json::Value) {
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "/var/registry"}},
        "http": {"addr": HOST, "tls": tls},
        "auth": auth,
    });
    write("/run/registry.json", config.to_string());
    sh(
        "systemd-run --quiet --unit registry docker-registry serve /run/registry.json
        mkdir /run/skopeo; cd /run/tls; cp ca.crt client.key /run/skopeo; \
        cp client.crt /run/skopeo/client.cert",
    );

    let copy = "skopeo copy --quiet --insecure-policy --format v2s2 --src-tls-verify=false \
                --dest-cert-dir /run/skopeo --dest-creds ada:secret";
    until("the image is pushed", || {
        try_sh(&format!(
            "{copy} docker://{}/library/busybox docker://{IMAGE}",
            node.registry.host
        ))
    });

    // A pull must now fetch everything, and from the real registry.
    node.remove_image("busybox");
    std::fs::remove_dir_all(CERTS_DIR).unwrap();
}

fn server_tls() -> serde_json::Value {
    json!({"certificate": "/run/tls/server.crt", "key": "/run/tls/server.key"})
}

#[test]
fn tls_and_basic_auth() {
    in_node(Init::Systemd, |node| {
        make_certificates();
        sh("htpasswd -Bbc /run/htpasswd ada secret");
        start_real_registry(
            node,
            json!({"htpasswd": {"realm": "lab", "path": "/run/htpasswd"}}),
            server_tls(),
        );

        assert_refused(
            node.try_pull(IMAGE, login("secret")),
            Code::Unavailable,
            &["invalid peer certificate"],
        );

        write(
            format!("{CERTS_DIR}/{HOST}/hosts.toml"),
            "ca = '/run/tls/ca.crt'",
        );
        assert_refused(
            node.try_pull(IMAGE, login("wrong")),
            Code::Unauthenticated,
            &["401 Unauthorized"],
        );

        node.try_pull(IMAGE, login("secret")).unwrap();
        assert_eq!(
            node.output_of(
                &node.run_host_network_pod(),
                app("app", "echo pulled").of_image(IMAGE)
            ),
            "pulled"
        );

        let encoded = AuthConfig {
            auth: sh("printf ada:secret | base64"),
            ..Default::default()
        };
        node.try_pull(IMAGE, Some(encoded)).unwrap();

        // A pull without a login is refused even though the node has the image.
        assert_refused(
            node.try_pull(IMAGE, None),
            Code::Unauthenticated,
            &["401 Unauthorized"],
        );
    });
}

/// Returns a JSON web token that lets `ada` use `team/app`, signed with the server's key.
fn signed_token() -> String {
    let access = json!([{"type": "repository", "name": "team/app", "actions": ["pull", "push"]}]);
    let claims = json!({
        "iss": "lab",
        "aud": "registry",
        "sub": "ada",
        "exp": 4_000_000_000_u64,
        "access": access,
    });
    sh(&format!(
        r#"cd /run/tls; encode() {{ basenc --base64url -w 0 | tr -d =; }}
        certificate=$(openssl x509 -in server.crt -outform der | base64 -w 0)
        header=$(printf '{{"alg":"RS256","x5c":["%s"]}}' "$certificate" | encode)
        body=$header.$(printf '{claims}' | encode)
        echo "$body.$(printf %s "$body" | openssl dgst -sha256 -sign server.key | encode)""#
    ))
}

#[test]
fn tokens_and_client_certificates() {
    in_node(Init::Systemd, |node| {
        make_certificates();
        let token = signed_token();

        // The token server hands the token to Ada alone. socat adds TLS to it.
        let issuer = Registry::start();
        let granted = json!({"token": token}).to_string();
        let basic = format!("Basic {}", sh("printf ada:secret | base64"));
        issuer.filter_responses(move |request, _| {
            let is_ada = request.headers.get("authorization") == Some(&basic)
                || request.body.contains("refresh_token=adas");
            if is_ada {
                Response::new(200, granted.clone())
            } else {
                Response::new(401, "")
            }
        });
        let listen =
            "OPENSSL-LISTEN:5444,fork,verify=0,cert=/run/tls/server.crt,key=/run/tls/server.key";
        sh(&format!(
            "systemd-run --quiet socat {listen} TCP:{}",
            issuer.host
        ));

        let auth = json!({
            "token": {
                "realm": "https://192.0.2.2:5444/token",
                "service": "registry",
                "issuer": "lab",
                "rootcertbundle": "/run/tls/ca.crt",
            },
        });
        let mut tls = server_tls();
        tls["clientcas"] = json!(["/run/tls/ca.crt"]);
        start_real_registry(node, auth, tls);

        sh(&format!(
            "mkdir -p {CERTS_DIR}; cp -r /run/skopeo {CERTS_DIR}/{HOST}"
        ));
        assert_refused(
            node.try_pull(IMAGE, None),
            Code::Unauthenticated,
            &["get a token from https://192.0.2.2:5444/token"],
        );

        let refresh = Some(AuthConfig {
            identity_token: "adas".into(),
            ..Default::default()
        });
        let bearer = Some(AuthConfig {
            registry_token: token,
            ..Default::default()
        });
        for auth in [login("secret"), refresh, bearer] {
            node.remove_image(&node.try_pull(IMAGE, auth).unwrap());
        }
    });
}

#[test]
fn mirrors_are_tried_in_order_and_never_see_the_registrys_login() {
    in_node(Init::Systemd, |node| {
        // The first mirror and the registry itself are down, the second mirror wants a login, and
        // the third has the image.
        let locked = Registry::start();
        let mirror = Registry::start();
        let hosts = format!(
            "server = 'http://127.0.0.1:2'\n[host.'http://127.0.0.1:1']\n[host.'http://{}']\n\
             [host.'http://{}']\n",
            locked.host, mirror.host
        );
        write(format!("{CERTS_DIR}/registry.example/hosts.toml"), hosts);
        locked.filter_responses(|_, _| {
            Response::new(401, "").header("WWW-Authenticate", "Basic realm=x")
        });
        let image = Image::empty().layer(Layer::default().file("file", ""));
        mirror.push("team/app:1", &image);
        assert_eq!(
            node.try_pull("registry.example/team/app:1", login("secret"))
                .unwrap(),
            image.id()
        );

        let requests = [locked.take_requests(), mirror.take_requests()];
        assert_eq!(requests.each_ref().map(Vec::len), [4, 4]);

        for request in requests.iter().flatten() {
            assert!(request.path.ends_with("?ns=registry.example"));
            assert!(!request.headers.contains_key("authorization"));
        }

        // When no host has the image, the error says what each of them has answered.
        let answers = [
            "127.0.0.1:1: Connection refused",
            &format!("{}: 401", locked.host),
            &format!("{}: 404", mirror.host),
            "127.0.0.1:2: Connection refused",
        ];
        assert_refused(
            node.try_pull("registry.example/team/app:2", None),
            Code::NotFound,
            &answers,
        );
    });
}

#[test]
fn a_login_is_not_carried_across_a_redirect_and_a_broken_download_resumes() {
    in_node(Init::Systemd, |node| {
        let front = Registry::start();
        let storage = Registry::start();
        let image = Image::empty().layer(Layer::default().file("file", vec![7; 300_000]));
        front.push("team/app:1", &image);
        storage.push("team/app:1", &image);

        // The front wants a login, and redirects blobs to the storage. The storage breaks each
        // connection after 100,000 bytes.
        let elsewhere = storage.host.clone();
        front.filter_responses(move |request, response| {
            match request.headers.get("authorization") {
                None => Response::new(401, "").header("WWW-Authenticate", "Basic realm=x"),
                Some(_) if request.path.contains("/blobs/") => Response::new(307, "")
                    .header("Location", format!("http://{elsewhere}{}", request.path)),
                Some(_) => response,
            }
        });
        storage.filter_responses(|_, mut response| {
            if response.body.len() > 100_000 {
                response.cut_at = Some(100_000);
            }
            response
        });
        std::fs::remove_dir_all(CERTS_DIR).unwrap();

        assert_eq!(
            node.try_pull(&format!("{}/team/app:1", front.host), login("secret"))
                .unwrap(),
            image.id()
        );

        let requests = storage.take_requests();
        assert!(
            requests
                .iter()
                .all(|it| !it.headers.contains_key("authorization"))
        );

        let ranges: Vec<_> = requests
            .iter()
            .filter_map(|it| it.headers.get("range"))
            .collect();
        assert_eq!(ranges, ["bytes=100000-", "bytes=200000-", "bytes=300000-"]);
    });
}

#[test]
fn a_mirror_gets_the_nodes_own_login_and_no_other_host_does() {
    in_node(Init::Systemd, |node| {
        make_certificates();
        sh("htpasswd -Bbc /run/htpasswd ada secret");
        let auth = json!({"htpasswd": {"realm": "lab", "path": "/run/htpasswd"}});
        start_real_registry(node, auth, server_tls());

        // The registry itself asks for a login too, and has none of the images.
        let origin = Registry::start();
        origin.filter_responses(|_, _| {
            Response::new(401, "").header("WWW-Authenticate", "Basic realm=\"lab\"")
        });
        let mirrored = format!(
            "server = 'http://{}'\n[host.'https://{HOST}']\nca = '/run/tls/ca.crt'",
            origin.host
        );
        write(format!("{CERTS_DIR}/origin.example/hosts.toml"), mirrored);
        write(
            format!("{CERTS_DIR}/{HOST}/hosts.toml"),
            "ca = '/run/tls/ca.crt'",
        );
        let image = "origin.example/team/app:1";

        const FILE: &str = "/etc/nacelle/auth.json";
        node.restart_daemon(&["--registry-auth-file", FILE]);
        let set_login = |key: &str, password: &str| {
            let file = json!({"auths": {key: {"username": "ada", "password": password}}});
            write(FILE, format!("\u{feff}{file:#}\n").replace('\n', "\r\n"));
        };
        assert_refused(
            node.try_pull(image, None),
            Code::FailedPrecondition,
            &[FILE],
        );

        set_login(HOST, "wrong");
        assert_eq!(
            node.try_pull(image, None).unwrap_err().code(),
            Code::Unauthenticated
        );
        let requests = origin.take_requests();
        assert!(!requests.is_empty());
        assert!(
            requests
                .iter()
                .all(|request| !request.headers.contains_key("authorization"))
        );

        // The file is read at each pull. A pod's secret for the registry is not for its mirror.
        set_login(&format!("https://{HOST}/v2/"), "secret");
        node.try_pull(image, None).unwrap();
        node.try_pull(image, login("the pod's")).unwrap();
        // Where the pod has a secret for the host, that comes first.
        node.try_pull(IMAGE, None).unwrap();
        assert_refused(
            node.try_pull(IMAGE, login("wrong")),
            Code::Unauthenticated,
            &["401 Unauthorized"],
        );

        for (content, cause) in [
            (json!({"auths": {HOST: {"auth": "hunter2!"}}}), "base64"),
            (json!({"auths": {"": {"auth": "YTpi"}}}), "no host"),
            (
                json!({"auths": {"host/team": {"auth": "YTpi"}}}),
                "whole host",
            ),
            (json!({"credsStore": "pass"}), "no credential helper"),
        ] {
            write(FILE, content.to_string());
            let outcome = node.try_pull(image, None);
            assert!(!format!("{outcome:?}").contains("hunter2"));
            assert_refused(outcome, Code::FailedPrecondition, &[FILE, cause]);
        }
    });
}
