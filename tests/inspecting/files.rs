//! `cp`.

use lab::cli::{error_of, json, stdout_of};
use lab::request::{app, idle, number, pod, volume};
use lab::shell::write;
use lab::{Init, in_node, sh};

use super::publish_bare_image;

#[test]
fn cp_copies_both_ways_whether_the_app_runs_or_not() {
    in_node(Init::Systemd, |node| {
        publish_bare_image(node);
        write("/var/volume/kept", "in the volume");
        write("/var/tree/below/file", "from the host");
        sh("ln -s below/file /var/tree/link; chmod 751 /var/tree/below");
        let bare = idle("bare")
            .of_image("lab/bare")
            .mounting(volume("/var/volume", "/data"));
        let bare = bare.with(|app| {
            app.command.clear();
            app.args.clear();
            app.security().run_as_user = number(1000);
        });
        let id = node.add(&node.run_pod(pod("web")), bare);

        for state in ["running", "exited"] {
            sh("rm -rf /var/out; mkdir /var/out");
            stdout_of("cd /var/out; nacelle cp web:/note copy; nacelle cp web/bare:data/kept .");
            assert_eq!(
                sh("cat /var/out/copy /var/out/kept"),
                "from the imagein the volume"
            );

            stdout_of(&format!("nacelle cp /var/tree web:/{state}"));
            stdout_of(&format!(
                "nacelle cp /var/tree/below/file web:/data/{state}"
            ));
            assert_eq!(sh(&format!("stat -c %u /var/volume/{state}")), "1000");
            assert_eq!(json(&format!("cp web:/{state} /var/out/tree"))["bytes"], 13);
            sh("diff -r --no-dereference /var/tree /var/out/tree");
            assert_eq!(sh("stat -c %a /var/out/tree/below"), "751");
            assert!(error_of("nacelle cp web:/note /dev/stdout").contains("a link, a device"));
            assert!(
                error_of("nacelle cp /var/out/copy web:/etc/hostname")
                    .contains("a volume is mounted")
            );
            sh("truncate -s 1T /var/volume/holes; echo end >>/var/volume/holes");
            stdout_of("nacelle cp web:/data/holes /var/out");
            assert_eq!(
                sh("tail -c 4 /var/out/holes; du -m /var/out/holes | cut -f 1"),
                "end\n1"
            );
            assert!(error_of("nacelle cp web:/absent /var/out").contains("no such file"));
            node.stop(&id, 0);
        }
        assert!(error_of("nacelle cp /var/a /var/b").contains("exactly one"));
    });
}

#[test]
fn no_link_in_an_app_leads_cp_to_the_hosts_files() {
    in_node(Init::Systemd, |node| {
        write("/var/host/secret", "the host's");
        sh("mkdir /var/volume");
        let script = "for dir in / /data; do
                ln -s /var/host $dir/absolute; ln -s ../../../../../../../../../var/host $dir/relative
                ln -s /proc/self/root/var/host $dir/magic; ln -s /var/host/secret $dir/file
            done; echo linked; exec sleep 1000";
        let linker = app("linker", script).mounting(volume("/var/volume", "/data"));
        let id = node.add(&node.run_pod(pod("web")), linker);
        node.wait_for_output(&id, "linked");
        write("/var/new", "new");

        for _state in ["running", "exited"] {
            for dir in ["", "/data"] {
                for path in ["absolute/secret", "relative/secret", "magic/secret", "file"] {
                    error_of(&format!("nacelle cp web:{dir}/{path} /var/stolen"));
                    lab::cli::run(&format!("nacelle cp /var/new web:{dir}/{path}"));
                    node.try_exec(
                        &id,
                        &["ln", "-sf", "/var/host/secret", &format!("{dir}/file")],
                        10,
                    )
                    .ok();
                    assert_eq!(
                        sh("ls /var/host; cat /var/host/secret"),
                        "secret\nthe host's"
                    );
                }
            }
            stdout_of("rm -rf /var/out; nacelle cp web:/data /var/out");
            assert_eq!(sh("readlink /var/out/absolute"), "/var/host");
            node.stop(&id, 0);
        }
    });
}

#[test]
fn a_link_in_the_place_of_a_volume_leads_neither_to_the_host_nor_to_the_image() {
    in_node(Init::Systemd, |node| {
        write("/var/host/dir/secret", "the host's");
        sh("mkdir -p /var/outer/last /var/outer/middle/dir /var/other");
        let script = "cd /outer; mv last gone; ln -s /var/host/dir last; mv middle away; ln -s /var/host middle
                      mv /a /b; mkdir /a; ln -s / /a/other";
        let swapper = app("swapper", script)
            .mounting(volume("/var/outer", "/outer"))
            .mounting(volume("/var/outer/last", "/last"))
            .mounting(volume("/var/outer/middle/dir", "/middle"))
            .mounting(volume("/var/other", "/a/other"));
        let id = node.add(&node.run_pod(pod("web")), swapper);
        assert_eq!(node.wait_for_exit(&id).exit_code, 0);

        write("/var/new", "new");
        for dir in ["last", "middle"] {
            error_of(&format!("nacelle cp web:/{dir}/secret /var/stolen"));
            error_of(&format!("nacelle cp /var/new web:/{dir}/new"));
        }
        assert_eq!(sh("ls /var/host/dir"), "secret");
        stdout_of("nacelle cp /var/new web:/bin; nacelle image verify");
    });
}
