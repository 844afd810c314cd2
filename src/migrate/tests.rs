use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;
use toml::{Table, toml};

use super::*;

const CRI_2: &str = "plugins.\"io.containerd.grpc.v1.cri\"";
const RUNTIME_3: &str = "plugins.\"io.containerd.cri.v1.runtime\"";

/// A directory with another runtime's files, and with nacelle's in `nacelle/`.
struct Machine(TempDir);

impl Machine {
    fn with(files: &[(&str, &str)]) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            let content = content
                .replace("CRI_2", CRI_2)
                .replace("RUNTIME_3", RUNTIME_3);
            let content = content.replace("HERE", machine.0.path().to_str().unwrap());
            fs::create_dir_all(machine.path(name).parent().unwrap()).unwrap();
            fs::write(machine.path(name), content).unwrap();
        }
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn plan(&self, name: &str) -> Result<Plan> {
        plan(Some(self.path(name)), &self.path("nacelle/config.toml"))
    }
}

fn plan_for(content: &str) -> Result<Plan> {
    Machine::with(&[("config.toml", content)]).plan("config.toml")
}

/// Returns the settings, without the one that every plan has, and the one that depends on this
/// machine's directories.
fn settings_of(plan: &Plan) -> Table {
    let mut settings = plan.settings.clone();
    assert_eq!(settings.remove("cgroup-layout"), Some("flat".into()));
    settings.remove("registry-config-dir");
    settings
}

/// Returns the last part of each setting that has a remark with this effect.
fn remarks(plan: &Plan, effect: Effect) -> Vec<&str> {
    let remarks = plan.remarks.iter().filter(|remark| remark.effect == effect);
    remarks
        .map(|remark| remark.setting.rsplit('.').next().unwrap())
        .collect()
}

fn error_of<T>(outcome: Result<T>) -> String {
    format!("{:#}", outcome.err().unwrap())
}

#[test]
fn both_versions_give_the_same_settings_however_the_file_is_saved() {
    let version_2 = "version = 2\ndebug.level = 'trace'\nmetrics.address = ':1338'\n[CRI_2]
        enable_selinux = true\nstream_server_port = '10010'\nimage_pull_progress_timeout = '1m30s'
        cni = { bin_dir = '/var/cni/bin', conf_dir = '/var/cni/net.d' }\n";
    let version_3 = "version = 3\ndebug.level = 'debug'\nmetrics.address = '0.0.0.0:1338'
        plugins.'io.containerd.cri.v1.images'.image_pull_progress_timeout = '90s'
        [RUNTIME_3]\nEnable_SELinux = true
        cni = { bin_dirs = ['/var/cni/bin'], conf_dir = '/var/cni/net.d' }
        [CRI_2]\nstream_server_port = '10010'\ncni.conf_dir = '/outdated'\n";
    let from_windows = format!("\u{feff}{}", version_2.replace('\n', "\r\n"));
    let expected = toml! {
        cni-conf-dir = "/var/cni/net.d"
        cni-bin-dir = ["/var/cni/bin"]
        selinux = true
        log-level = "debug"
        pull-stall-seconds = 90
        stream-address = "127.0.0.1:10010"
        metrics-address = "0.0.0.0:1338"
        handler-alias = ["runc=ns"]
    };
    for content in [version_2, version_3, &from_windows] {
        assert_eq!(settings_of(&plan_for(content).unwrap()), expected);
    }
}

#[test]
fn imports_are_read_in_order_and_once_each() {
    let machine = Machine::with(&[
        (
            "[a]/config.toml",
            "imports = ['conf.d/*.toml', 'none/*']\nCRI_2.enable_selinux = true",
        ),
        (
            "[a]/conf.d/1.toml",
            "imports = ['../config.toml']\nCRI_2.cni.conf_dir = '/first'",
        ),
        (
            "[a]/conf.d/2.toml",
            "[RUNTIME_3]\nenable_selinux = false\ncni.conf_dir = '/second'",
        ),
        ("[a]/conf.d/2.toml.bak", "not TOML"),
    ]);
    let plan = machine.plan("[a]/config.toml").unwrap();
    assert_eq!(plan.sources.len(), 3);
    assert_eq!(plan.settings["cni-conf-dir"].as_str(), Some("/second"));
    assert!(!plan.settings.contains_key("selinux"));
}

#[test]
fn each_setting_that_is_left_has_a_remark_unless_it_is_a_default() {
    let plan = plan_for(
        "root = '/data/containerd'\noom_score = -999\n[CRI_2]
         enable_unprivileged_ports = false\nenable_unprivileged_icmp = true
         disable_apparmor = false\nmax_container_log_line_size = 16384\nmisspelt = 1
         sandbox_image = 'pause'\nregistry.configs.'a.example'.auth.password = 'hunter2'
         containerd.runtimes.runc.privileged_without_host_devices = true",
    )
    .unwrap();
    assert_eq!(
        remarks(&plan, Effect::LessStrict),
        [
            "enable_unprivileged_ports",
            "privileged_without_host_devices"
        ]
    );
    assert_eq!(remarks(&plan, Effect::Lost), ["root", "misspelt", "auth"]);
    assert_eq!(
        remarks(&plan, Effect::Unneeded),
        ["oom_score", "sandbox_image"]
    );
    assert!(!serde_json::to_string(&plan).unwrap().contains("hunter2"));
}

#[test]
fn what_containerd_1_forbids_by_default_has_a_remark() {
    let less_strict = |content| remarks(&plan_for(content).unwrap(), Effect::LessStrict).join(" ");
    assert_eq!(
        less_strict("version = 2\nCRI_2.enable_unprivileged_icmp = true"),
        "enable_unprivileged_ports"
    );
    assert_eq!(less_strict("version = 3"), "");
}

#[test]
fn what_is_mistyped_or_no_longer_in_effect_is_not_carried_over() {
    let plan = plan_for(
        "version = 3\n[CRI_2]\nenable_selinux.now = true\nregistry.mirrors.docker.io.endpoint = ['a']
         registry.configs.b.tls.insecure_skip_verify = true",
    )
    .unwrap();
    assert_eq!(settings_of(&plan), toml! { handler-alias = ["runc=ns"] });
    assert!(plan.registry_files.is_empty());
    assert_eq!(remarks(&plan, Effect::Lost), ["now", "endpoint", "tls"]);
}

#[test]
fn only_handlers_of_plain_containers_become_aliases() {
    let plan = plan_for(
        "version = 3\n[CRI_2.containerd]\ndefault_runtime_name = 'kata'\n[CRI_2.containerd.runtimes]
         kata = { runtime_type = 'io.containerd.kata.v2', privileged_without_host_devices = true }
         gvisor = { runtime_type = 'io.containerd.runc.v2', options.BinaryName = '/bin/runsc' }
         shim = { runtime_type = 'io.containerd.runc.v2', runtime_path = '/containerd-shim-kata-v2' }
         typo.runtime_typ = 'io.containerd.kata.v2'
         fast = { runtime_type = 'io.containerd.runc.v2', options.BinaryName = '/bin/crun' }
         nvidia.options.BinaryName = '/usr/local/nvidia/toolkit/nvidia-container-runtime.cdi'",
    )
    .unwrap();
    assert_eq!(
        settings_of(&plan),
        toml! { handler-alias = ["runc=ns", "fast=ns", "nvidia=ns"] }
    );
    assert_eq!(remarks(&plan, Effect::LessStrict), ["kata"]);
    assert_eq!(
        remarks(&plan, Effect::Lost),
        ["kata", "gvisor", "shim", "typo", "nvidia"]
    );
}

#[test]
fn a_base_spec_gives_its_rlimits() {
    let spec = r#"{"process": {"rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 1048576},
        {"type": "RLIMIT_MEMLOCK", "soft": 18446744073709551615, "hard": 18446744073709551615}]}}"#;
    let config = "CRI_2.containerd.runtimes.runc.base_runtime_spec = 'HERE/spec.json'";
    let machine = Machine::with(&[("config.toml", config), ("spec.json", spec)]);
    assert_eq!(
        machine.plan("config.toml").unwrap().settings["default-ulimit"],
        vec!["nofile=65536:1048576", "memlock=unlimited:unlimited"].into()
    );
    let without_spec = plan_for(config).unwrap();
    assert!(without_spec.remarks[0].explanation.contains("spec.json"));
}

#[test]
fn mirrors_and_their_certificates_become_hosts_files() {
    let machine = Machine::with(&[(
        "config.toml",
        "[CRI_2.registry]
         mirrors.'docker.io'.endpoint = ['z.example', 'https://a.example/v2/hub']
         mirrors.'plain.example:5000'.endpoint = ['http://plain.example:5000']
         mirrors.'*'.endpoint = ['localhost:30020']
         configs.'z.example'.tls = { ca_file = '/ca', cert_file = '/cert', key_file = '/key' }",
    )]);
    machine.plan("config.toml").unwrap().apply().unwrap();
    let file = |name: &str| machine.read(&format!("nacelle/certs.d/{name}/hosts.toml"));
    let tls = "client = [[\"/cert\", \"/key\"]]\nca = \"/ca\"\n";
    assert_eq!(
        file("docker.io"),
        format!(
            "[host.\"https://z.example\"]\n{tls}\n\
             [host.\"https://a.example/v2/hub\"]\noverride_path = true\n"
        )
    );
    assert_eq!(
        file("plain.example:5000"),
        "server = \"http://plain.example:5000\"\n"
    );
    assert_eq!(file("_default"), "[host.\"http://localhost:30020\"]\n");
    assert_eq!(file("z.example"), format!("{tls}\n{}", file("_default")));
}

#[test]
fn docker_hub_is_no_mirror_of_itself() {
    let config = "CRI_2.registry.mirrors.'docker.io'.endpoint = ['https://registry-1.docker.io']";
    let plan = plan_for(config).unwrap();
    let files = Vec::from_iter(plan.registry_files.values());
    assert_eq!(files, ["server = \"https://registry-1.docker.io\"\n"]);
    assert_eq!(remarks(&plan, Effect::Lost), [""; 0]);
}

#[test]
fn a_bad_setting_is_named_with_its_file() {
    for (content, expected) in [
        (
            "CRI_2.containerd.default_runtime_name = 'kata'",
            "no file defines the handler",
        ),
        (
            "CRI_2.registry.mirrors.a.endpoint = ['htps://b']",
            "endpoint: an endpoint is no http",
        ),
        (
            "CRI_2.registry.configs.a.tls.key_file = '/key'",
            "key_file: it has no cert_file",
        ),
        (
            "CRI_2.registry.mirrors.'https://me:pw@a/'.endpoint = []",
            "mirrors.a/.endpoint: its",
        ),
        ("version = 9", "config.toml: version: versions up to 4"),
        (
            "CRI_2.enable_selinux = 'yes'",
            "cri\".enable_selinux: this string is of the wrong type",
        ),
        ("imports = ['absent.toml']", "absent.toml: No such file"),
        (
            "debug.level = 'loud'",
            "debug.level: there is no such level",
        ),
        (
            "CRI_2.registry.mirrors.'../x'.endpoint = ['a']",
            "not named after a registry's host",
        ),
        (
            "crio.runtime.default_ulimits = ['files=1']",
            "default_ulimits: read the ulimit",
        ),
        ("\n[plugins.{{.Name}}]", "config.toml:2:"),
    ] {
        let error = error_of(plan_for(content));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn crio_needs_only_its_drop_in_files() {
    let machine = Machine::with(&[
        (
            "crio.conf.d/10-crio.conf",
            "[crio.runtime]\nlog_level = 'debug'\nselinux = false\ndefault_ulimits = ['nofile=1:2']
             hooks_dir = []
             runtimes.runc = { runtime_path = '/usr/libexec/crio/runc', monitor_path = '/conmon' }
             runtimes.kata = { runtime_type = 'vm', runtime_path = '/shim' }
             runtimes.youki.inherit_default_runtime = true\ndefault_runtime = 'kata'",
        ),
        (
            "crio.conf.d/20-own",
            "[crio]\nruntime = { log_level = 'warn', pids_limit = 1024 }
             network.plugin_dirs = ['/cni']\nmetrics.enable_metrics = true",
        ),
    ]);
    let plan = machine.plan("crio.conf").unwrap();
    let mut expected = toml! {
        cni-bin-dir = ["/cni"]
        log-level = "warn"
        default-ulimit = ["nofile=1:2"]
        metrics-address = "127.0.0.1:9090"
        handler-alias = ["crun=ns", "runc=ns"]
    };
    let default_policy = "/etc/containers/policy.json";
    if std::path::Path::new(default_policy).exists() {
        expected.insert("signature-policy".into(), default_policy.into());
    }
    assert_eq!(settings_of(&plan), expected);
    assert!(remarks(&plan, Effect::LessStrict).contains(&"pids_limit"));
    assert!(remarks(&plan, Effect::Lost).contains(&"kata"));
}

#[test]
fn an_empty_table_defines_a_handler() {
    let content = "[crio.runtime]\ndefault_runtime = 'runc'\n[crio.runtime.runtimes.runc]";
    let machine = Machine::with(&[("crio.conf", content)]);
    let settings = settings_of(&machine.plan("crio.conf").unwrap());
    let aliases = settings["handler-alias"].as_array().unwrap();
    assert!(aliases.contains(&"runc=ns".into()));
}

#[test]
fn nri_carries_over_but_for_its_validator_and_the_plugins_that_a_runtime_starts() {
    let containerd = "[plugins.'io.containerd.nri.v1.nri']\nsocket_path = '/run/own.sock'
        plugin_request_timeout = '2500ms'\nplugin_path = 'HERE/plugins'
        plugin_registration_timeout = '5s'\ndefault_validator.enable = true";
    let crio = "[crio.nri]\nnri_listen = '/run/own.sock'\nnri_plugin_dir = 'HERE/plugins'
        nri_plugin_request_timeout = 3000000000
        default_validator.nri_enable_default_validator = true";
    for content in [containerd, crio] {
        let machine = Machine::with(&[("config.toml", content), ("plugins/10-own", "")]);
        let plan = machine.plan("config.toml").unwrap();
        assert_eq!(plan.settings["nri-socket"], "/run/own.sock".into());
        assert_eq!(plan.settings["nri-timeout-seconds"], 3.into());
        assert!(!plan.settings.contains_key("no-nri"));
        assert!(remarks(&plan, Effect::LessStrict).contains(&"default_validator"));
        let lost = remarks(&plan, Effect::Lost);
        assert!(lost.iter().any(|name| name.ends_with("/plugins")));
    }

    for off in [
        "plugins.'io.containerd.nri.v1.nri' = { disable = true, socket_path = '/run/own.sock' }",
        "plugins.'io.containerd.nri.v1.nri'.disable_connections = true",
        "disabled_plugins = ['io.containerd.nri.v1.nri']",
        "crio.nri.enable_nri = false",
    ] {
        let settings = plan_for(off).unwrap().settings;
        assert_eq!(settings["no-nri"], true.into());
        assert!(!settings.contains_key("nri-socket"));
    }
}

#[test]
fn crios_hooks_traces_and_logins_carry_over() {
    let config = "[crio]\nruntime.hooks_dir = ['/hooks']\nimage.global_auth_file = 'HERE/auth.json'
        tracing = { enable_tracing = true, tracing_endpoint = 'collector:4317' }";
    let plan_with = |logins| {
        let machine = Machine::with(&[("crio.conf", config), ("auth.json", logins)]);
        machine.plan("crio.conf").unwrap()
    };
    let plan = plan_with(r#"{"auths": {"a.example": {"auth": "YTpi"}}}"#);
    assert_eq!(plan.settings["hooks-dir"], vec!["/hooks"].into());
    assert_eq!(plan.settings["tracing-endpoint"], "collector:4317".into());
    assert!(plan.settings.contains_key("registry-auth-file"));

    let plan = plan_with(r#"{"auths": {"a.example/team": {"auth": "YTpi"}}}"#);
    assert!(!plan.settings.contains_key("registry-auth-file"));
    assert!(remarks(&plan, Effect::Lost).contains(&"global_auth_file"));
}

#[test]
fn a_hook_file_that_would_stop_every_app_is_not_carried_over() {
    let config = "crio.runtime.hooks_dir = ['HERE/hooks']";
    let old_format = r#"{"hook": "/bin/true", "stages": ["prestart"], "cmds": [".*"]}"#;
    let machine = Machine::with(&[("crio.conf", config), ("hooks/old.json", old_format)]);
    let plan = machine.plan("crio.conf").unwrap();
    assert!(!plan.settings.contains_key("hooks-dir"));
    assert!(remarks(&plan, Effect::LessStrict).contains(&"hooks_dir"));
}

#[test]
fn another_socket_another_snapshotter_and_the_mirrors_in_hosts_files_have_remarks() {
    let config = "version = 3\ngrpc.address = '/run/own'
        [CRI_2]\nregistry.config_path = 'HERE/certs'\ncontainerd.snapshotter = 'zfs'";
    let machine = Machine::with(&[
        ("config.toml", config),
        ("certs/a/hosts.toml", "host.'https://m'.rewrite.'^a' = 'b'"),
        (
            "certs/b/hosts.toml",
            "host.'https://m'.forward_credentials = true",
        ),
    ]);
    let plan = machine.plan("config.toml").unwrap();
    assert_eq!(plan.containerd_socket, Some("/run/own".into()));
    assert_eq!(
        remarks(&plan, Effect::Lost),
        ["/run/own", "toml", "toml", "snapshotter"]
    );
}

#[test]
fn applying_keeps_what_the_operator_has_written() {
    let own = "# Mine.\nlog-level = 'debug'";
    let machine = Machine::with(&[
        (
            "config.toml",
            "debug.level = 'debug'\nCRI_2.registry.config_path = '/certs'",
        ),
        (
            "other.toml",
            "debug.level = 'warn'\nCRI_2.registry.mirrors.a.endpoint = ['b']",
        ),
        ("nacelle/real.toml", own),
        ("nacelle/real.new", "a draft"),
    ]);
    let real = machine.path("nacelle/real.toml");
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink(&real, machine.path("nacelle/config.toml")).unwrap();

    let error = error_of(machine.plan("other.toml").unwrap().apply());
    assert!(
        error.contains("log-level = \"debug\" in place of \"warn\""),
        "{error}"
    );
    assert_eq!(machine.read("nacelle/real.toml"), own);
    assert!(!machine.path("nacelle/certs.d").exists());

    let plan = machine.plan("config.toml").unwrap();
    assert_eq!(plan.apply().unwrap().len(), 1);
    assert_eq!(plan.apply().unwrap().len(), 0);
    assert_eq!(machine.read("nacelle/real.new"), "a draft");
    assert_eq!(
        machine.read("nacelle/real.toml"),
        format!(
            "{own}\nhandler-alias = [\"runc=ns\"]\nregistry-config-dir = \"/certs\"\n\
             cgroup-layout = \"flat\"\n"
        )
    );
    assert_eq!(
        fs::metadata(&real).unwrap().permissions().mode() & 0o777,
        0o640
    );
}
