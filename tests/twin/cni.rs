//! Compares the calls that CNI plugins get, and what the runtimes do with their answers.

use lab::api::*;
use lab::call;
use lab::request::pod;
use lab::runtime::CNI_CONFIG;
use lab::shell::{eventually, sh, write, write_script};
use lab::twin::{Side, twin};
use serde_json::{Value, json};

/// A plugin that records each call, and then runs the script that [`set_script`] has left for it,
/// if there is one.
const SPY: &str = r#"name=${0##*/}
printf '%s %s\t%s\t%s\n' $name $CNI_COMMAND \
    "$(env | grep -iE '^CNI_|_proxy=' | sort | xargs)" "$(cat)" >>/run/spy/calls
[ ! -e /run/spy/$name.$CNI_COMMAND ] || . /run/spy/$name.$CNI_COMMAND"#;

/// Makes spies named `first`, `second` and `third` the only plugins. Each gives the pod an address.
fn install_spies(side: &Side) {
    for name in ["first", "second", "third"] {
        write_script(&format!("/var/cni/{name}"), SPY);
        answer(
            name,
            json!({"ips": [{"version": "4", "address": "10.1.0.2/24"}]}),
        );
    }

    if !side.is_nacelle() {
        sh("sed -i s,/usr/lib/cni,/var/cni, /etc/containerd/config.toml");
    }
    side.configure("cni-bin-dir = ['/var/cni']", "");
}

/// Makes `plugin` run `script` whenever it is called with `command`.
fn set_script(plugin: &str, command: &str, script: &str) {
    write(format!("/run/spy/{plugin}.{command}"), script);
}

/// Makes `plugin` answer ADD with `result`.
fn answer(plugin: &str, result: Value) {
    set_script(plugin, "ADD", &format!("echo '{result}'"));
}

/// Returns a network configuration list that has these plugins.
fn list(name: &str, version: &str, plugins: &[&str]) -> Value {
    let plugins: Vec<_> = plugins.iter().map(|name| json!({"type": name})).collect();
    json!({"name": name, "cniVersion": version, "plugins": plugins})
}

/// Replaces the network's file, and waits until the runtime has read it. containerd reads it a
/// moment later, and then shows the network's name in its status.
fn use_file(side: &Side, path: &str, name: &str, text: &str) {
    sh("find /etc/cni/net.d -maxdepth 1 -type f -delete");
    write(path, text);
    eventually("the runtime has read it", || {
        let info = call!(side.runtime.status(StatusRequest { verbose: true }))
            .unwrap()
            .info;
        info.get("cniconfig")
            .is_none_or(|config| config.contains(&format!("\"Name\":\"{name}\"")))
    });
    write("/run/spy/calls", "");
}

/// Makes `list` the node's network.
fn use_list(side: &Side, list: &Value) {
    use_file(
        side,
        CNI_CONFIG,
        list["name"].as_str().unwrap(),
        &list.to_string(),
    );
}

/// One call that a plugin has recorded.
struct Call {
    /// The plugin and the command, such as `first ADD`.
    name: String,
    environment: String,
    input: Value,
}

/// Returns the calls since this was last called. The pod's ID and its namespace's path are replaced
/// by fixed words.
fn take_calls() -> Vec<Call> {
    let text = sh(
        "sed -E 's,/var/run/netns/[a-z0-9-]+,PIN,; s/[0-9a-f]{64}/ID/g' /run/spy/calls; \
         : >/run/spy/calls",
    );
    let parse = |line: &str| {
        let [name, environment, input] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("bad call {line}")
        };
        // containerd's CNI_ARGS come in a random order.
        let environment = environment.replace("CNI_ARGS=", "CNI_ARGS ");
        let mut words: Vec<_> = environment.split([' ', ';']).collect();
        words.sort_unstable();
        Call {
            name: name.into(),
            environment: words.join(" "),
            input: input.parse().unwrap(),
        }
    };
    text.lines().map(parse).collect()
}

/// Returns the calls' names, separated by commas.
fn names(calls: &[Call]) -> String {
    calls
        .iter()
        .map(|call| call.name.as_str())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Notes which calls were made, with the environment and the input of each.
fn note_calls(side: &Side, key: &str, calls: &[Call]) {
    side.note(format!("{key}: calls"), names(calls));

    for call in calls {
        side.note(
            format!("{key}: environment of {}", call.name),
            &call.environment,
        );
        side.note(format!("{key}: input of {}", call.name), &call.input);
    }
}

/// Runs a pod and removes it, and notes its addresses and every call until it has stopped.
fn run_and_remove(side: &Side, key: &str, config: PodSandboxConfig) -> Vec<Call> {
    let web = side.run_pod(config);
    let network = side.pod_status(&web).network.unwrap();
    let others: Vec<_> = network
        .additional_ips
        .iter()
        .map(|other| &other.ip)
        .collect();
    side.note(
        format!("{key}: addresses"),
        format!("{} {others:?}", network.ip),
    );

    side.try_stop_pod(&web.id).unwrap();
    let calls = take_calls();
    note_calls(side, key, &calls);

    side.remove_pod(&web.id);
    take_calls();
    calls
}

/// Returns the condition `NetworkReady` of the runtime's status.
fn is_network_ready(side: &Side) -> bool {
    let response = call!(side.runtime.status(StatusRequest::default())).unwrap();
    let conditions = response.status.unwrap().conditions;
    conditions
        .iter()
        .any(|condition| condition.r#type == "NetworkReady" && condition.status)
}

#[test]
fn plugins_get_the_same_arguments_and_results() {
    twin(|side| {
        install_spies(side);
        let capabilities = json!({
            "portMappings": true, "bandwidth": true, "dns": true, "cgroupPath": true,
            "io.kubernetes.cri.pod-annotations": true, "mac": true,
        });
        let plugins = json!([
            {
                "type": "first",
                "capabilities": capabilities,
                "name": "own",
                "runtimeConfig": {"stale": 1},
            },
            {"Type": "second", "Capabilities": {"dns": true, "bandwidth": false}},
        ]);
        use_list(
            side,
            &json!({"name": "able", "cniVersion": "1.0.0", "plugins": plugins}),
        );
        run_and_remove(side, "plain pod", pod("plain"));

        let port = |host_port, protocol: Protocol, host_ip: &str| PortMapping {
            host_port,
            container_port: 80,
            protocol: protocol.into(),
            host_ip: host_ip.into(),
        };

        let full = pod("full").with(|pod| {
            pod.port_mappings = vec![
                port(8080, Protocol::Tcp, ""),
                port(53, Protocol::Udp, "192.0.2.2"),
                port(0, Protocol::Sctp, ""),
                port(-1, Protocol::Tcp, ""),
            ];
            pod.dns_config = Some(DnsConfig {
                servers: vec!["192.0.2.53".into()],
                ..Default::default()
            });
            pod.annotations = [("kubernetes.io/egress-bandwidth".into(), "1.001Ki".into())].into();
        });
        run_and_remove(side, "full pod", full);

        // The runtime converts each result to the network's version before the next plugin gets it.
        let rich = json!({
            "Interfaces": [
                {"name": "veth1", "mtu": 1400},
                {"NAME": "eth0", "sandbox": "/ns", "pciID": "1", "odd": 1},
            ],
            "IPs": [
                {"version": "4", "interface": 0, "address": "10.1.0.1/24"},
                {"version": "6", "interface": 1, "Address": "fd00::2/64", "gateway": "fd00::1"},
                {"version": "4", "interface": 1, "address": "10.1.0.2/24", "gateway": null},
                {"version": "6", "address": "fd00::3/64"},
                {"version": "4", "address": "10.1.0.3/24"},
            ],
            "routes": [{"dst": "0.0.0.0/0", "gw": "10.1.0.1", "table": 0, "mtu": 0}],
            "dns": {"search": ["lab"], "options": []},
            "vendor": "extra",
        });
        let old = json!({
            "ip4": {"ip": "10.1.0.2/24", "routes": [{"dst": "0.0.0.0/0"}]},
            "ip6": {"ip": "fd00::2/64"},
        });
        let in_version = |result: &Value, version: &str| {
            let mut result = result.clone();
            result["cniVersion"] = version.into();
            result
        };

        for (name, version, result) in [
            ("unversioned", "", old.clone()),
            ("v0.3.1", "0.3.1", rich.clone()),
            ("v1.0.0", "1.0.0", rich.clone()),
            ("newer-answer", "0.4.0", in_version(&rich, "1.1.0")),
            ("older-answer", "1.0.0", in_version(&rich, "0.3.1")),
            ("oldest-answer", "0.4.0", in_version(&old, "0.2.0")),
        ] {
            answer("first", result.clone());
            answer("second", result);
            use_list(side, &list(name, version, &["first", "second"]));
            run_and_remove(side, name, pod("web"));
        }
    });
}

#[test]
fn the_same_files_make_the_network() {
    twin(|side| {
        install_spies(side);
        write("/etc/cni/net.d/00-directory.conf/file", "");
        for network in ["extended", "inlined", "bare", "single"] {
            write(
                format!("/etc/cni/net.d/{network}/20-b.conf"),
                r#"{"type": "third"}"#,
            );
            write(
                format!("/etc/cni/net.d/{network}/10-a.conf"),
                r#"{"type": "second", "mtu": 1.5e3}"#,
            );
            write(
                format!("/etc/cni/net.d/{network}/15-ignored.json"),
                r#"{"type": "absent"}"#,
            );
        }

        // Runs a pod, and returns its ADD calls.
        let added = |key: &str| {
            let mut calls = run_and_remove(side, key, pod("web"));
            calls.retain(|call| call.name.ends_with("ADD"));
            calls
        };

        use_list(side, &list("extended", "1.0.0", &["first"]));
        side.expect(
            "a directory adds plugins",
            names(&added("extended")),
            "first ADD, second ADD, third ADD",
        );

        let mut inlined = list("inlined", "1.0.0", &["first"]);
        inlined["loadOnlyInlinedPlugins"] = "True".into();
        inlined["disableCheck"] = "true".into();
        use_list(side, &inlined);
        side.expect(
            "unless the list forbids it",
            names(&added("inlined")),
            "first ADD",
        );

        use_list(side, &json!({"name": "bare", "cniVersion": "1.0.0"}));
        side.expect(
            "a list needs none of its own",
            names(&added("bare")),
            "second ADD, third ADD",
        );

        let single = concat!(
            r#"{"Name": "single", "CNIVersion": "0.4.0", "#,
            r#""type": "first", "plugins": [{"type": "third"}]}"#
        );
        use_file(side, "/etc/cni/net.d/10-single.json", "single", single);
        side.expect(
            "a single plugin stays alone",
            names(&added("single")),
            "first ADD",
        );

        // A list may offer several versions, and the highest that the runtime knows is used.
        for (name, version, versions, right) in [
            (
                "highest",
                "",
                json!(["0.4.0", "1.0.0", "9.0.0", "0.3.1"]),
                "1.0.0",
            ),
            ("both", "1.0.0", json!(["0.4.0"]), "1.0.0"),
            ("too-new", "2.0.0", json!(["0.4.0"]), "0.4.0"),
        ] {
            let mut offering = list(name, version, &["first"]);
            offering["cniVersions"] = versions;
            use_list(side, &offering);
            side.expect(
                format!("{name}: version"),
                added(name)[0].input["cniVersion"].as_str().unwrap(),
                right,
            );
        }
    });
}

#[test]
fn a_pod_stops_although_its_plugins_have_changed_or_complain() {
    twin(|side| {
        install_spies(side);
        let both = |name: &str| list(name, "1.0.0", &["first", "second"]);
        let stops = |key: &str, id: &str, right: bool| {
            side.expect(key, side.try_stop_pod(id).is_ok(), right)
        };

        use_list(side, &both("complaining"));
        for (name, script, right) in [
            (
                "specified",
                r#"echo '{"code": 999, "msg": "no", "details": "endpoint not found"}'; exit 1"#,
                true,
            ),
            (
                "on-stderr",
                "echo 'endpoint not found' >&2; echo giving up >&2; exit 1",
                true,
            ),
            ("busy", "echo busy >&2; exit 1", false),
        ] {
            let web = side.run_pod(pod(name));
            set_script("first", "DEL", script);
            stops(&format!("stops when DEL says {name}"), &web.id, right);
            set_script("first", "DEL", "");
        }

        // A missing file is an error only while the pod's namespace still exists.
        let web = side.run_pod(pod("unpinned"));
        set_script(
            "first",
            "DEL",
            "echo $CNI_NETNS >/run/spy/pin; echo 'open x: no such file or directory' >&2; exit 1",
        );
        stops("stops when a file is missing", &web.id, false);
        sh("umount $(cat /run/spy/pin); rm $(cat /run/spy/pin)");
        side.expect("address without a namespace", side.address(&web), "");

        stops(
            "stops when a file and the namespace are missing",
            &web.id,
            true,
        );
        set_script("first", "DEL", "");

        // These pods are started under one configuration, and stopped under others.
        let stale = side.run_pod(pod("stale"));
        let dropped = side.run_pod(pod("dropped"));
        let upgrading = side.run_pod(pod("upgrading"));
        let uninstalled = side.run_pod(pod("uninstalled"));

        set_script(
            "second",
            "DEL",
            "tail -n 1 /run/spy/calls | grep -q reconfigured || { echo unauthorized >&2; exit 1; }",
        );
        use_list(side, &both("reconfigured"));
        stops("stops when only today's entry works", &stale.id, true);

        sh("mv /var/cni/second /var/cni/away");
        stops(
            "stops when a listed plugin is missing",
            &upgrading.id,
            false,
        );
        use_list(side, &list("alone", "1.0.0", &["first"]));
        stops("stops when a plugin is uninstalled", &uninstalled.id, true);
        let calls = take_calls();
        side.expect("the other plugin is called", names(&calls), "first DEL");
        side.note("network that DEL is told of", &calls[0].input["name"]);

        sh("mv /var/cni/away /var/cni/second");
        stops(
            "stops when a plugin that is no longer listed fails",
            &dropped.id,
            true,
        );

        take_calls();
        side.remove_pod(&dropped.id);
        side.note("calls for a pod that has stopped", names(&take_calls()));
    });
}

#[test]
fn plugins_may_be_slow_busy_or_talkative() {
    twin(|side| {
        install_spies(side);
        use_list(side, &list("asked", "1.1.0", &["first", "second"]));
        set_script("first", "STATUS", "sleep 4");
        side.expect("ready after a slow STATUS", is_network_ready(side), true);

        note_calls(side, "status", &take_calls());
        set_script("first", "STATUS", "exit 1");
        side.expect("ready after a failed STATUS", is_network_ready(side), false);

        use_list(side, &list("plain", "1.0.0", &["first"]));

        // A program cannot be executed while it is open for writing.
        let installer = std::fs::File::options()
            .append(true)
            .open("/var/cni/first")
            .unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(700));
                drop(installer);
            });
            side.expect(
                "runs while a plugin is being written",
                side.try_run_pod(pod("early")).is_ok(),
                true,
            );
        });

        let flood =
            "echo a word for the log >&2; head -c 2000000 /dev/zero | tr '\\0' ' ' >&2 || exit 1";
        set_script("first", "ADD", &format!("{flood}; . /run/spy/second.ADD"));
        side.expect(
            "runs when a plugin says much",
            side.try_run_pod(pod("talkative")).is_ok(),
            true,
        );

        eventually("its words are logged", || {
            side.journal().contains("a word for the log")
        });

        for (name, script) in [
            ("failing", "exit 1"),
            ("addressless", "echo {}"),
            ("garbled", "echo nonsense"),
        ] {
            set_script("first", "ADD", script);
            take_calls();
            side.expect(
                format!("{name}: runs"),
                side.try_run_pod(pod(name)).is_ok(),
                false,
            );
            side.note(format!("{name}: calls"), names(&take_calls()));
        }

        use_list(side, &list("incomplete", "1.0.0", &["absent"]));
        side.note("ready without a plugin's program", is_network_ready(side));
    });
}

#[test]
fn plugins_get_the_proxy_if_the_setting_says_so() {
    twin(|side| {
        install_spies(side);
        side.extend_unit("Environment=HTTPS_PROXY=http://127.0.0.1:9");
        use_list(side, &list("asked", "1.1.0", &["first"]));
        let has_proxy =
            || is_network_ready(side) && take_calls()[0].environment.contains("HTTPS_PROXY");
        side.expect("proxy by default", has_proxy(), false);

        side.configure("cni-bin-dir = ['/var/cni']\ncni-proxy = true", "");
        side.expect("proxy with the setting", has_proxy(), true);
    });
}
