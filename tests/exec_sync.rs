//! Tests `ExecSync`, which kubelet uses for probes and lifecycle hooks.

use lab::node::assert_refused;
use lab::request::idle;
use lab::{Code, Init, in_node};

#[test]
fn output_and_exit_code_come_back() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let response = node
            .try_exec(&id, &["sh", "-c", "printf 'a\\377'; echo b >&2; exit 3"], 0)
            .unwrap();
        assert_eq!(response.stdout, b"a\xff");
        assert_eq!(response.stderr, b"b\n");
        assert_eq!(response.exit_code, 3);

        let signalled = node
            .try_exec(&id, &["sh", "-c", "kill -USR1 $$"], 0)
            .unwrap();
        assert_eq!(signalled.exit_code, 138);

        assert_refused(
            node.try_exec(&id, &["absent"], 0),
            Code::InvalidArgument,
            &["exec in app app", "\"absent\"", "not found"],
        );

        // Output is cut off just below 16 MiB, and the exit code still comes back.
        let flood = node
            .try_exec(&id, &["sh", "-c", "head -c 40000000 /dev/zero; exit 4"], 0)
            .unwrap();
        assert_eq!(flood.stdout.len() >> 20, 15);
        assert_eq!(flood.exit_code, 4);

        node.stop(&id, 0);
        assert_refused(
            node.try_exec(&id, &["true"], 0),
            Code::FailedPrecondition,
            &["not running"],
        );
    });
}

#[test]
fn a_timeout_kills_every_descendant_and_leaves_no_zombie() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        let script = "(setsid sleep 1000 &); sleep 1000 | sleep 1000";
        std::thread::scope(|scope| {
            for _ in 0..20 {
                scope.spawn(|| {
                    assert_refused(
                        node.try_exec(&id, &["sh", "-c", script], 1),
                        Code::DeadlineExceeded,
                        &["timed out"],
                    )
                });
            }
        });
        // Three processes remain: the app, this command's reaper, and this command.
        lab::eventually("the descendants are gone", || {
            node.exec(&id, "set -- /proc/[0-9]*; echo $#") == "3"
        });
    });
}

#[test]
fn a_child_in_the_background_does_not_delay_the_call_and_keeps_running() {
    in_node(Init::Systemd, |node| {
        let id = node.add(&node.run_host_network_pod(), idle("app"));
        node.exec(
            &id,
            "(until [ -e /go ]; do sleep 0.05; done; echo unheard && touch /alive; sleep 1000) & \
             echo started",
        );

        // The child creates /alive only if it can still write to its output.
        node.exec(&id, "touch /go; until [ -e /alive ]; do sleep 0.05; done");
    });
}
