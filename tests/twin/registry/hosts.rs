//! Compares which host is asked for what, and how often.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use lab::registry::{Registry, Response};
use lab::twin::twin;

use super::{Sample, WHOLE_PULL, remove_default_mirror, set_hosts};

/// The registry that the images' names refer to.
const NAME: &str = "reg.example";

#[test]
fn hosts_toml_is_read_as_containerd_reads_it() {
    twin(|side| {
        remove_default_mirror();
        let origin = &side.registry;
        let mirror = &Registry::start();

        // Each step has more keys for the mirror, and the requests that the mirror and the origin
        // must then get.
        let content_only = ("GET manifest, GET config, GET layer", "HEAD tag");
        for (step, keys, (at_mirror, at_origin)) in [
            ("stray-key", "plain-http = true", (WHOLE_PULL, "")),
            ("pull-only", "capabilities = ['pull']", content_only),
            ("other-case", "Capabilities = ['PULL']", content_only),
            ("no-capabilities", "capabilities = []", (WHOLE_PULL, "")),
            ("long-duration", "dial_timeout = '1m30s'", (WHOLE_PULL, "")),
            ("tls-settings", "skip_verify = true", (WHOLE_PULL, "")),
            ("push-only", "capabilities = ['push']", ("", WHOLE_PULL)),
        ] {
            set_hosts(
                NAME,
                format!(
                    "server = 'http://{}'\n[host.'http://{}']\n{keys}",
                    origin.host, mirror.host
                ),
            );
            let sample = Sample::push(step, &[origin, mirror]);
            side.expect(step, sample.pull(side, NAME, None), "pulled");
            side.expect(
                format!("{step}: mirror"),
                sample.requests(mirror),
                at_mirror,
            );
            side.expect(
                format!("{step}: origin"),
                sample.requests(origin),
                at_origin,
            );
        }

        for (step, content) in [
            ("invalid", "server = 7"),
            ("no-server", "capabilities = ['push']"),
        ] {
            set_hosts(&origin.host, content);
            side.expect(
                step,
                Sample::push(step, &[origin]).pull(side, &origin.host, None),
                "pulled",
            );
        }

        for (step, path, keys, right) in [
            (
                "prefix",
                "/cache/",
                "",
                "/cache/v2/team/app/manifests/prefix?ns=reg.example",
            ),
            (
                "override",
                "//a/./b",
                "override_path = true",
                "/a/b/team/app/manifests/override?ns=reg.example",
            ),
        ] {
            set_hosts(
                NAME,
                format!("server = 'http://{}{path}'\n{keys}", origin.host),
            );
            Sample::push(step, &[origin]).pull(side, NAME, None);
            side.expect(step, &origin.take_requests()[0].path, right);
        }

        if side.is_nacelle() {
            let journal = side.journal();
            let stray = format!(
                "{NAME}/hosts.toml: the key host.http://{}.plain-http is unknown",
                mirror.host
            );
            for phrase in [
                &stray,
                "all of hosts.toml is ignored",
                "capabilities and override_path are ignored",
            ] {
                assert!(journal.contains(phrase), "{phrase} in {journal}");
            }
        }
    });
}

#[test]
fn a_passing_fault_is_waited_out_only_at_the_last_host() {
    twin(|side| {
        let origin = &side.registry;
        let mirror = &Registry::start();
        set_hosts(
            NAME,
            format!(
                "server = 'http://{}'\n[host.'http://{}']",
                origin.host, mirror.host
            ),
        );

        // A mirror gets each request this many times before the origin is asked.
        for (status, attempts) in [(404, 1), (503, 1), (502, 1), (429, 5), (408, 5)] {
            mirror.filter_responses(move |_, _| {
                Response::new(status, "").header("Retry-After", "3600")
            });
            let step = format!("mirror-{status}");
            let sample = Sample::push(&step, &[origin, mirror]);
            side.expect(&step, sample.pull(side, NAME, None), "pulled");

            let each = WHOLE_PULL
                .split(", ")
                .flat_map(|request| vec![request; attempts])
                .collect::<Vec<_>>();
            side.expect(
                format!("{step}: mirror"),
                sample.requests(mirror),
                each.join(", "),
            );
        }

        // The origin fails this many times, and then answers. The status 0 stands for a connection
        // that closes with no answer.
        for (status, times) in [
            (0, 2),
            (408, 2),
            (429, 2),
            (500, 1),
            (503, 1),
            (504, 1),
            (502, 1),
            (503, 2),
        ] {
            let count = AtomicUsize::new(0);
            origin.filter_responses(move |_, response| {
                if count.fetch_add(1, Relaxed) < times {
                    Response::new(status, "")
                } else {
                    response
                }
            });
            mirror.filter_responses(|_, _| Response::new(404, ""));
            let step = format!("last-{status}-{times}");
            let sample = Sample::push(&step, &[origin]);
            let seen = format!(
                "{}: {}",
                sample.pull(side, NAME, None),
                sample.requests(origin)
            );
            side.expect(
                step,
                seen,
                format!("pulled: {}{WHOLE_PULL}", "HEAD tag, ".repeat(times)),
            );
        }
    });
}
