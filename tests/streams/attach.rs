//! Tests attaching to an app.

use lab::request::app;
use lab::{Init, in_node, sh};

use super::TRANSPORTS;
use super::client::{CLOSE, STATUS, STDIN, STDOUT, attach, read_all, read_until, send};

#[test]
fn several_clients_attach_at_once_and_the_end_of_input_only_detaches() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", "while read line; do echo \"got $line\"; done").with(|app| app.stdin = true),
        );
        let mut clients = [attach(node, &id, true), attach(node, &id, true)];
        // Each client waits for the app's answer, which shows that it is attached.
        for (client, word) in clients.iter_mut().zip(["one", "two"]) {
            send(client, STDIN, format!("{word}\n").as_bytes());
            read_until(client, |channels| {
                channels[STDOUT].ends_with(&format!("got {word}\n"))
            });
        }

        let [mut first, mut second] = clients;
        send(&mut first, CLOSE, &[STDIN]);
        let [_, stdout, _, status] = read_all(first);
        assert!(stdout == "got two\n", "{stdout} {status}");
        assert!(status.contains("Success"), "{stdout} {status}");

        send(&mut second, STDIN, b"three\n");
        read_until(&mut second, |channels| channels[STDOUT] == "got three\n");
        assert_eq!(node.log(&id).stdout, "got one\ngot two\ngot three\n");
    });
}

#[test]
fn with_stdin_once_the_end_of_input_reaches_the_app() {
    in_node(Init::Systemd, |node| {
        let web = node.run_host_network_pod();
        for (index, transport) in TRANSPORTS.iter().enumerate() {
            let id = node.add(
                &web,
                app(&format!("app-{index}"), "wc -l; exit 5").with(|app| {
                    app.stdin = true;
                    app.stdin_once = true;
                }),
            );
            assert_eq!(
                sh(&format!("seq 100000 | crictl attach {transport} -i {id}")),
                "100000"
            );
            assert_eq!(node.wait_for_exit(&id).exit_code, 5);
        }
    });
}

#[test]
fn a_stalled_client_is_told_so_and_never_holds_up_the_app() {
    in_node(Init::Systemd, |node| {
        let id = node.add(
            &node.run_host_network_pod(),
            app("app", "read go; head -c 60000000 /dev/zero").with(|app| app.stdin = true),
        );
        let mut stalled = attach(node, &id, true);
        send(&mut stalled, STDIN, b"go\n");
        assert_eq!(node.wait_for_exit(&id).exit_code, 0);
        assert!(read_all(stalled)[STATUS].contains("reading more slowly than the app writes"));
    });
}
