//! Compares the runtimes' use of certificates and proxies, and their choice between TLS and plain
//! HTTP. socat adds TLS to the lab's registry.

use std::net::TcpStream;

use lab::registry::{Registry, Response};
use lab::runtime::CERTS_DIR;
use lab::sh;
use lab::shell::{until, write};
use lab::twin::twin;
use serde_json::json;

use super::{
    Sample, ada, demand_token, grant, outcome, remove_default_mirror, set_hosts, token_methods,
};

/// The node's own address. The runtimes treat it as strictly as any remote host, which they do not
/// do for loopback.
const ADDRESS: &str = "192.0.2.2";

/// Makes `NAME.crt` and `NAME.key` in `/run/tls`. `openssl req -x509` marks a certificate as an
/// authority by default. The expired one is valid for only the second in which it is made, because
/// newer versions of OpenSSL refuse an end that lies before the start.
fn make_certificates() {
    sh(&format!(
        r#"mkdir /run/tls; cd /run/tls; exec 2>/dev/null
        key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        new() {{ openssl req -x509 $key -subj /CN=$1 -keyout $1.key -out $1.crt "${{@:2}}"; }}
        here='-addext subjectAltName=IP:{ADDRESS}'
        new ca; new other-ca; new own $here; new misnamed -addext subjectAltName=IP:192.0.2.9
        new marked -CA ca.crt -CAkey ca.key $here
        new leaf -CA ca.crt -CAkey ca.key $here -addext basicConstraints=CA:FALSE
        new by-leaf -CA leaf.crt -CAkey leaf.key $here -addext basicConstraints=CA:FALSE
        new no-signer -addext keyUsage=digitalSignature
        new by-no-signer -CA no-signer.crt -CAkey no-signer.key $here
        new for-clients $here -addext extendedKeyUsage=clientAuth
        new stranger -CA other-ca.crt -CAkey other-ca.key
        openssl req -x509 $key -subj /CN=ca -keyout false-ca.key -out false-ca.crt
        new forged -CA false-ca.crt -CAkey false-ca.key $here
        openssl req $key -subj /CN=v1 -keyout v1.key |
            openssl x509 -req -CA ca.crt -CAkey ca.key -out v1.crt
        cp own.key expired.key
        openssl x509 -in own.crt -signkey own.key -days 0 -out expired.crt
        sleep 1"#
    ));
}

/// Serves `registry` with the certificate `name`, and returns the address.
fn serve(registry: &Registry, name: &str, port: u16) -> String {
    let listen = format!(
        "OPENSSL-LISTEN:{port},fork,verify=0,cert=/run/tls/{name}.crt,key=/run/tls/{name}.key"
    );
    sh(&format!(
        "systemd-run --quiet socat {listen} TCP:{}",
        registry.host
    ));
    wait_for_port(port)
}

/// Waits until something listens on this port of the node, and returns the address.
fn wait_for_port(port: u16) -> String {
    let address = format!("{ADDRESS}:{port}");
    until("it listens", || TcpStream::connect(&address));
    address
}

#[test]
fn a_servers_certificate_is_judged_as_go_judges_it() {
    twin(|side| {
        remove_default_mirror();
        make_certificates();
        let registry = &side.registry;
        let pull = |step: &str, host: &str, right: &str| {
            side.expect(
                step,
                Sample::push(step, &[registry]).pull(side, host, None),
                right,
            );
        };

        // Each step has the certificate that the server shows, the one that the runtime trusts, and
        // the outcome.
        let steps = [
            ("own", "own", "pulled"),
            ("own", "ca", "failed"),
            ("marked", "ca", "pulled"),
            ("leaf", "leaf", "pulled"),
            ("by-leaf", "leaf", "failed"),
            ("by-no-signer", "no-signer", "failed"),
            ("forged", "ca", "failed"),
            ("misnamed", "misnamed", "failed"),
            ("expired", "expired", "failed"),
            ("for-clients", "for-clients", "failed"),
        ];
        for (port, (shown, trusted, right)) in (6000..).zip(steps) {
            let host = serve(registry, shown, port);
            set_hosts(&host, format!("ca = '/run/tls/{trusted}.crt'"));
            pull(&format!("{shown}-by-{trusted}"), &host, right);
        }

        let host = serve(registry, "own", 5000);
        set_hosts(&host, "");
        pull("untrusted", &host, "failed");
        sh(&format!("cp /run/tls/own.crt {CERTS_DIR}/{host}/ca.crt"));
        pull("empty-hosts-toml", &host, "pulled");
        set_hosts(
            "reg.example",
            format!("server = 'http://{host}'\nskip_verify = true"),
        );
        pull("http-at-a-tls-port", "reg.example", "pulled");
        set_hosts("_default", "[host.'http://127.0.0.1:1']");
        pull("localhost-with-tls", "localhost:5000", "pulled");
        pull("localhost-without-tls", &registry.host, "pulled");

        let front = &Registry::start();
        let target = format!("https://{host}");
        front.filter_responses(move |request, _| {
            Response::new(307, "").header("Location", format!("{target}{}", request.path))
        });
        pull("from-localhost-to-untrusted", &front.host, "failed");
        for (step, hosts) in [
            ("trusted", "ca = '/run/tls/own.crt'"),
            ("unverified", "skip_verify = true"),
        ] {
            set_hosts(&front.host, hosts);
            pull(&format!("from-localhost-to-{step}"), &front.host, "pulled");
        }

        if side.is_nacelle() {
            assert!(
                side.journal()
                    .contains(&format!("hosts.toml: ca is not used for {}", front.host))
            );
        }

        // Each variable replaces only its own half of the system's authorities.
        sh("mkdir -p /etc/pki/tls/certs; cp /run/tls/own.crt /etc/pki/tls/certs");
        side.extend_unit("Environment=SSL_CERT_FILE=/run/tls/ca.crt");
        pull("system-file", &serve(registry, "leaf", 5001), "pulled");
        pull("system-directory", &serve(registry, "own", 5002), "pulled");

        let server = &Registry::start();
        server.filter_responses(|_, _| grant());
        demand_token(registry, &format!("http://{}/token", server.host));
        for (step, hosts, auth, right) in [
            ("plain-realm", "", None, "GET"),
            ("plain-realm-secret", "", ada(), "GET"),
            (
                "plain-realm-opted-in",
                "allow_plain_token_server = true",
                ada(),
                "POST",
            ),
        ] {
            set_hosts(&host, hosts);
            let sample = Sample::push(step, &[registry]);
            side.expect(step, sample.pull(side, &host, auth), "pulled");
            side.expect(
                format!("{step}: token server"),
                token_methods(server),
                right,
            );
        }
    });
}

/// The real registry is empty, so "not found" shows that it has accepted the client.
#[test]
fn the_client_certificate_that_the_server_wants_is_shown() {
    twin(|side| {
        make_certificates();
        let tls = json!({
            "certificate": "/run/tls/leaf.crt",
            "key": "/run/tls/leaf.key",
            "clientcas": ["/run/tls/ca.crt"],
        });
        let config = json!({
            "version": "0.1",
            "storage": {"inmemory": {}},
            "http": {"addr": ":5443", "tls": tls},
        });
        write("/run/registry.json", config.to_string());
        sh("systemd-run --quiet docker-registry serve /run/registry.json");
        let host = wait_for_port(5443);
        let pull = || outcome(side.try_pull(&format!("{host}/team/app:1"), None));

        sh(&format!(
            "mkdir {CERTS_DIR}/{host}; cd /run/tls; cp ca.crt {CERTS_DIR}/{host}"
        ));
        side.expect("none", pull(), "failed");

        sh(&format!(
            "cd /run/tls; cat marked.key marked.crt >{CERTS_DIR}/{host}/node.cert"
        ));
        side.expect("key in the same file", pull(), "not found");

        let pair = |certificate: &str, key: &str| {
            format!("['/run/tls/{certificate}.crt', '/run/tls/{key}.key']")
        };
        for (step, pairs, right) in [
            ("version 1", pair("v1", "v1"), "not found"),
            (
                "second pair",
                format!(
                    "{}, {}",
                    pair("stranger", "stranger"),
                    pair("marked", "marked")
                ),
                "not found",
            ),
            ("wrong key", pair("v1", "marked"), "failed"),
        ] {
            set_hosts(&host, format!("ca = 'ca.crt'\nclient = [{pairs}]"));
            side.expect(step, pull(), right);
        }
    });
}

#[test]
fn no_proxy_is_read_as_go_reads_it() {
    twin(|side| {
        remove_default_mirror();
        let proxy = Registry::start();
        sh(&format!(
            "systemd-run --quiet socat TCP-LISTEN:5000,fork TCP:{}",
            side.registry.host
        ));
        wait_for_port(5000);

        // Each step has a registry's name, and whether NO_PROXY exempts it. The proxy has no
        // images.
        let steps = [
            ("reg.corp.example", true),
            ("corp.example", false),
            ("right.port", true),
            ("wrong.port", false),
        ];
        let names = steps.map(|(name, _)| name).join(" ");
        sh(&format!("echo '{ADDRESS} {names}' >>/etc/hosts"));
        let exceptions = "*.corp.example,right.port:5000,wrong.port:5001";
        side.extend_unit(&format!(
            "Environment=HTTP_PROXY=ada:secret@{} NO_PROXY={exceptions}",
            proxy.host
        ));
        for (name, is_direct) in steps {
            set_hosts(name, format!("server = 'http://{name}:5000'"));
            let pulled = Sample::push(name, &[&side.registry]).pull(side, name, None);
            side.expect(name, pulled, if is_direct { "pulled" } else { "not found" });

            let login = proxy
                .take_requests()
                .first()
                .and_then(|it| it.headers.get("proxy-authorization").cloned());
            side.note(format!("{name}: the proxy's login"), format!("{login:?}"));
        }
    });
}
