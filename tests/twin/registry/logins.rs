//! Compares how the runtimes answer challenges and ask for tokens, and which hosts get a pod's
//! secret.

use lab::api::AuthConfig;
use lab::registry::{Registry, Response};
use lab::twin::{Side, twin};

use super::{
    ADAS_LOGIN, Sample, ada, challenge, demand_token, grant, has_login, remove_default_mirror,
    set_hosts, token_methods,
};

/// The query parameters with which a token for `team/app` is requested.
const SCOPE: &str = "scope=repository%3Ateam%2Fapp%3Apull&service=lab";

/// Returns the token server's requests in full. containerd makes each twice, so repeats are left
/// out.
fn token_requests(server: &Registry) -> String {
    let mut lines = Vec::new();
    for request in server.take_requests() {
        let header = |name| request.headers.get(name).cloned().unwrap_or_default();
        let parts = [
            &request.method,
            &request.path,
            &request.body,
            &header("authorization"),
            &header("x-lab"),
        ];
        let line = parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .cloned()
            .collect::<Vec<_>>()
            .join(" ");
        if !lines.contains(&line) {
            lines.push(line);
        }
    }
    lines.join("\n")
}

/// Makes `registry` want Ada's login.
fn demand_password(registry: &Registry) {
    registry.filter_responses(|request, response| {
        if has_login(request, ADAS_LOGIN) {
            response
        } else {
            challenge("Basic realm=x")
        }
    });
}

#[test]
fn a_token_is_asked_for_as_containerd_asks() {
    twin(|side| {
        remove_default_mirror();
        let registry = &side.registry;
        let server = &Registry::start();

        // Pulls an image, and checks that the token server has got the requests in `right`.
        let step = |name: &str, auth: Option<AuthConfig>, right: String| {
            side.expect(
                name,
                Sample::push(name, &[registry]).pull(side, &registry.host, auth),
                "pulled",
            );
            side.expect(
                format!("{name}: token requests"),
                token_requests(server),
                right,
            );
        };

        let realm = format!("http://{}/token", server.host);
        demand_token(registry, &realm);
        server.filter_responses(|_, _| grant());
        let get = format!("GET /token?{SCOPE}");
        let post = format!(
            "POST /token client_id=nacelle&grant_type=password&password=secret&{SCOPE}&username=ada"
        );
        let refresh = format!(
            "POST /token client_id=nacelle&grant_type=refresh_token&refresh_token=r&{SCOPE}"
        );
        let with_token = |auth: Option<AuthConfig>| {
            Some(AuthConfig {
                identity_token: "r".into(),
                ..auth.unwrap_or_default()
            })
        };

        let encoded = |text: &str| {
            Some(AuthConfig {
                auth: text.into(),
                ..AuthConfig::default()
            })
        };

        step("anonymous", None, get.clone());
        step("password", ada(), post.clone());
        step("encoded", encoded("YWRhOnNl\nY3JldA=="), post.clone());
        step(
            "no-password",
            Some(AuthConfig {
                username: "ada".into(),
                ..AuthConfig::default()
            }),
            get.clone(),
        );
        step("refresh", with_token(None), refresh.clone());
        step("encoded-refresh", encoded("OnI="), refresh);
        step("password-first", with_token(ada()), post.clone());
        let elsewhere = ada().map(|auth| AuthConfig {
            server_address: "https://other.example".into(),
            ..auth
        });
        step("other-server", elsewhere, get.clone());

        // A token server that refuses a POST is asked again with a GET.
        for status in [400, 401, 404, 405] {
            server.filter_responses(move |request, _| {
                if request.method == "POST" {
                    Response::new(status, "")
                } else {
                    grant()
                }
            });
            step(
                &format!("post-{status}"),
                ada(),
                format!("{post}\n{get} {ADAS_LOGIN}"),
            );
        }

        server.filter_responses(|_, _| {
            Response::new(
                200,
                r#"{"token": "old", "Access_Token": "t", "issued_at": null} and more"#,
            )
        });
        step("odd-answer", None, get.clone());

        set_hosts(
            &registry.host,
            format!("header = {{ Authorization = '{ADAS_LOGIN}', x-lab = 'yes' }}"),
        );
        step("headers", None, format!("{get} {ADAS_LOGIN} yes"));
        set_hosts(&registry.host, "");

        let bearer = format!(
            r#"BEARER Realm="{}",scope="b a\"""#,
            realm.replace('/', r"\/")
        );
        registry.filter_responses(move |request, response| {
            if has_login(request, "Bearer t") {
                return response;
            }
            challenge("Basic realm=x").header("WWW-Authenticate", &bearer)
        });
        step(
            "scopes",
            None,
            "GET /token?scope=a%22&scope=b&scope=repository%3Ateam%2Fapp%3Apull".into(),
        );

        registry.filter_responses(|_, response| response);
        step("unreadable-but-unasked", encoded("!"), String::new());
    });
}

#[test]
fn a_secret_goes_to_another_host_only_if_the_operator_says_so() {
    twin(|side| {
        remove_default_mirror();
        note_secret_at_a_mirror(side);
        note_secret_after_a_redirect(side);
    });
}

/// Notes whether a mirror gets the secret: by default, when the secret names the mirror, and when
/// `hosts.toml` allows it.
fn note_secret_at_a_mirror(side: &Side) {
    let mirror = &Registry::start();
    demand_password(mirror);
    let hosts = format!(
        "server = 'http://127.0.0.1:1'\n[host.'http://{}']\n",
        mirror.host
    );
    set_hosts("reg.example", &hosts);
    let sample = Sample::push("withheld", &[mirror]);
    let pulled = side.try_pull("reg.example/team/app:withheld", ada());
    let has_hint =
        pulled.is_err_and(|status| status.message().contains("`forward_credentials = true`"));
    side.expect(
        "mirror, by default",
        format!("{}; hint: {has_hint}", sample.requests(mirror)),
        "HEAD tag; hint: true",
    );

    let whole =
        "HEAD tag, HEAD tag as ada, GET manifest as ada, GET config as ada, GET layer as ada";
    let named = ada().map(|auth| AuthConfig {
        server_address: format!("http://{}", mirror.host),
        ..auth
    });
    let sample = Sample::push("named", &[mirror]);
    sample.pull(side, "reg.example", named);
    side.expect(
        "mirror, named by the secret",
        sample.requests(mirror),
        whole,
    );

    set_hosts("reg.example", hosts + "forward_credentials = true");
    let sample = Sample::push("forwarded", &[mirror]);
    sample.pull(side, "reg.example", ada());
    side.expect("mirror, opted in", sample.requests(mirror), whole);
}

/// Notes whether the secret reaches the token server of a host that the registry redirects to.
fn note_secret_after_a_redirect(side: &Side) {
    let front = &side.registry;
    let back = &Registry::start();
    let server = &Registry::start();
    let target = format!("http://{}", back.host.replace("127.0.0.1", "localhost"));
    front.filter_responses(move |request, _| {
        Response::new(307, "").header("Location", format!("{target}{}", request.path))
    });
    demand_token(back, &format!("http://{}/token", server.host));
    server.filter_responses(|_, _| grant());
    let whole = "HEAD tag, HEAD tag with Bearer t, GET manifest with Bearer t, GET config with \
                 Bearer t, GET layer with Bearer t";
    for (step, hosts, auth, at_server) in [
        ("anonymous", "", None, "GET"),
        ("secret", "", ada(), "GET"),
        ("opted-in", "forward_credentials = true", ada(), "POST"),
    ] {
        set_hosts(&front.host, hosts);
        let sample = Sample::push(step, &[front, back]);
        side.expect(
            format!("redirect, {step}"),
            sample.pull(side, &front.host, auth),
            "pulled",
        );
        side.expect(
            format!("redirect, {step}: target"),
            sample.requests(back),
            whole,
        );
        side.expect(
            format!("redirect, {step}: token server"),
            token_methods(server),
            at_server,
        );
        side.expect(
            format!("redirect, {step}: token at the front"),
            sample.requests(front).contains("Bearer"),
            false,
        );
    }

    set_hosts(
        &front.host,
        format!("forward_credentials = true\nheader.Authorization = '{ADAS_LOGIN}'"),
    );
    Sample::push("header", &[front, back]).pull(side, &front.host, None);
    let is_shown = server
        .take_requests()
        .iter()
        .any(|request| has_login(request, ADAS_LOGIN));
    side.expect(
        "redirect: the operator's login at the token server",
        is_shown,
        false,
    );
}
