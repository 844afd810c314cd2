//! Compares commands in an app, programs that cannot be executed, and the records in an app's log.

use lab::image::{Image, Layer};
use lab::request::{app, idle, pod};
use lab::shell::{eventually, sh, tool, try_sh, until, write_script};
use lab::twin::{Side, twin};

/// Runs a command in an app. Returns its exit code and output, or the code of the call's error.
fn outcome(side: &Side, id: &str, command: &[&str], timeout: i64) -> String {
    match side.try_exec(id, command, timeout) {
        Ok(done) => format!(
            "{} {} {}",
            done.exit_code,
            done.stdout.escape_ascii(),
            done.stderr.escape_ascii()
        ),
        Err(status) => format!("{:?}", status.code()),
    }
}

/// A script that leaves a child in the background, which prints after the script has ended.
const LATE_CHILD: &str = "(sleep 1.5; echo late) & echo early";

#[test]
fn commands_give_the_same_answers() {
    twin(|side| {
        let id = side.add(&side.run_host_network_pod(), idle("app"));
        for (name, script, timeout) in [
            (
                "both streams",
                "printf 'a\\377\\r\\n'; echo b >&2; exit 3",
                0,
            ),
            ("signal", "kill -USR1 $$", 0),
            ("input", "cat", 0),
            ("timeout", "echo begun; exec sleep 100", 1),
            ("negative timeout", "echo done", -1),
            ("child in the background", LATE_CHILD, 0),
        ] {
            side.note(name, outcome(side, &id, &["sh", "-c", script], timeout));
        }

        for megabytes in [16, 20] {
            let flood = side.try_exec(
                &id,
                &["head", "-c", &format!("{megabytes}000000"), "/dev/zero"],
                0,
            );
            let length = flood
                .map(|done| done.stdout.len())
                .map_err(|_| "too long for the client");
            side.note(format!("{megabytes} MB of output"), format!("{length:?}"));
        }

        side.expect(
            "streamed, with a child in the background",
            sh(&format!("crictl exec {id} sh -c '{LATE_CHILD}'")),
            "early\nlate",
        );

        let without_input = side.add(
            &side.run_pod(pod("deaf")),
            app("app", "while sleep 0.2; do echo heard; done"),
        );
        let attach =
            format!("head -n 3 <(crictl attach -i {without_input} </dev/null 2>/dev/null) | wc -l");
        side.expect(
            "attached with input to an app that takes none",
            sh(&attach),
            3,
        );

        side.configure("exec-sync-awaits-output = true", "");
        side.expect(
            "awaited, with a child in the background",
            side.exec(&id, LATE_CHILD),
            "early\nlate",
        );
    });
}

#[test]
fn a_program_that_cannot_be_executed_says_why() {
    twin(|side| {
        let dynamic = std::fs::read("/bin/true").unwrap();
        let mut foreign = dynamic.clone();
        // The ELF header's machine becomes the VAX.
        foreign[18..20].copy_from_slice(&[75, 0]);
        let programs = Layer::default()
            .program("plain", "echo hello\n")
            .program("crlf", "#!/bin/sh\r\necho hello\r\n")
            .program("bash", "#! /bin/bash -e\necho hello\n")
            .program("forbidden", "#!/etc/passwd\n")
            .program("dynamic", dynamic)
            .program("foreign", foreign);
        side.publish("lab/broken:latest", &Image::busybox().layer(programs));

        let web = side.run_host_network_pod();
        let host = side.add(&web, idle("host").of_image("lab/broken"));
        let create = |program: &str| {
            let config =
                idle(&program.replace('/', "-")).with(|app| app.command = vec![program.into()]);
            side.try_create(&web, config.of_image("lab/broken"))
                .unwrap()
        };

        // These programs are found, and then the kernel refuses them. The app starts, and exits
        // with the reason in its log.
        for (program, error, explanation) in [
            ("/plain", "exec format error", "has no #! line"),
            (
                "/crlf",
                "no such file or directory",
                r#"interpreter "/bin/sh\r" is missing; the script has CRLF"#,
            ),
            (
                "/bash",
                "no such file or directory",
                r#"interpreter "/bin/bash" is missing"#,
            ),
            (
                "/forbidden",
                "permission denied",
                r#"interpreter "/etc/passwd" cannot be run"#,
            ),
            ("/dynamic", "no such file or directory", "/ld-linux"),
            ("/foreign", "exec format error", "another architecture"),
        ] {
            let id = create(program);
            side.expect(
                format!("{program}: starts"),
                side.try_start(&id).is_ok(),
                true,
            );

            let status = side.wait_for_exit(&id);
            let log = side.log(&id).stderr;
            let ending = format!(
                "{} {} {:?}",
                status.exit_code, status.reason, status.message
            );
            side.expect(format!("{program}: status"), ending, "255 Error \"\"");

            let first_line = log.lines().next().unwrap_or_default();
            side.expect(
                format!("{program}: first line"),
                first_line,
                format!("exec {program}: {error}"),
            );
            side.expect(
                format!("{program}: is explained"),
                log.contains(explanation),
                true,
            );

            let probe = side.try_exec(&host, &[program], 0).unwrap();
            side.expect(
                format!("{program}: probe"),
                format!("{} {}", probe.exit_code, probe.stderr == log.as_bytes()),
                "255 true",
            );
        }

        // These are not executable files at all, so the start itself fails.
        for program in [
            "absent",
            "/absent",
            "/etc/passwd",
            "/etc",
            "/etc/passwd/below",
        ] {
            let id = create(program);
            side.note(
                format!("code of StartContainer: {program}"),
                format!("{:?}", side.try_start(&id).unwrap_err().code()),
            );

            let status = side.status(&id);
            let ending = format!(
                "{} {} {}",
                status.exit_code, status.reason, status.started_at
            );
            side.expect(format!("{program}: status"), ending, "128 StartError 0");
            side.expect(
                format!("{program}: message names it"),
                status.message.contains(program),
                true,
            );
            side.note(format!("{program}: log"), format!("{:?}", side.log(&id)));
            side.note(
                format!("code of ExecSync: {program}"),
                outcome(side, &host, &[program], 0),
            );
        }
    });
}

#[test]
fn the_log_has_the_same_records() {
    twin(|side| {
        let web = side.run_host_network_pod();
        let line = |length: usize| format!("head -c {length} /dev/zero | tr '\\0' x");
        for (name, script, terminal) in [
            (
                "line-ends",
                r"printf 'a\r\nb\rc\n\n\r\n\r\r\n d \n'".to_owned(),
                false,
            ),
            ("binary", r"printf '\0\377\033[0m\303\n'".into(), false),
            (
                "unfinished",
                r"printf a; sleep 0.1; printf 'b\nc\r'; printf d >&2".into(),
                false,
            ),
            (
                "at-the-limit",
                format!(
                    "{0}; echo; {0}; printf '\\r'; sleep 0.1; echo; {0}",
                    line(16384)
                ),
                false,
            ),
            (
                "over-the-limit",
                format!(
                    "{}; echo; {}; echo; {}",
                    line(16385),
                    line(32768),
                    line(40000)
                ),
                false,
            ),
            (
                "reopened",
                "echo a >/dev/stdout; echo b >>/dev/stdout; echo c >/dev/stderr".into(),
                false,
            ),
            (
                "terminal",
                r"echo a; echo b >&2; printf 'c\r\nd'; sleep 0.2".into(),
                true,
            ),
        ] {
            let config = app(name, &script).with(|app| app.tty = terminal);
            let path = side.wait_for_exit(&side.add(&web, config)).log_path;

            let bytes = std::fs::read(&path).unwrap();
            let mut records: Vec<_> = bytes
                .split_inclusive(|byte| *byte == b'\n')
                .map(describe_record)
                .collect();
            // The order between the two streams is left to chance.
            records.sort_by_key(|record| record.starts_with("stderr"));
            side.note(name, records.concat());
            side.note(
                format!("{name}: file"),
                sh(&format!("stat -c '%a %U %G' {path}")),
            );
        }
    });
}

/// Returns a log record's first 30 bytes after its time, and their whole length.
fn describe_record(record: &[u8]) -> String {
    let rest = record.splitn(2, |byte| *byte == b' ').nth(1).unwrap();
    format!(
        "{}({}) ",
        rest[..rest.len().min(30)].escape_ascii(),
        rest.len()
    )
}

/// Runs `crictl exec` as the unit `name`, and returns once its command has begun. The command and a
/// child of it wait for the file `/go`, and then create `/NAME.done` and `/NAME.child`.
fn begin_exec(side: &Side, id: &str, name: &str, flags: &str) {
    let wait = "until [ -e /go ]; do sleep 0.05; done";
    // The shells write their last files themselves. A `touch` could be killed by the SIGHUP at the
    // command's end, and would not be counted among the command's processes.
    let child = format!("trap : HUP; touch /{name}.begun; {wait}; : >/{name}.child");
    let script = format!("({child}) >/dev/null 2>&1 & {wait}; : >/{name}.done");
    let crictl = format!(
        "{} exec {flags} {id} sh -c '{script}'",
        tool("crictl").display()
    );
    // `script` gives crictl a terminal, and `sleep` gives it an input that stays open.
    let client = if flags == "-it" {
        format!("sleep 1000 | script -qec \"{crictl}\" /dev/null")
    } else {
        crictl
    };
    write_script(
        &format!("/var/clients/{name}"),
        &format!("{client}; echo $? >/run/{name}.code"),
    );
    sh(&format!(
        "systemd-run --quiet --unit {name} /var/clients/{name}"
    ));
    side.exec(
        id,
        &format!("until [ -e /{name}.begun ]; do sleep 0.05; done"),
    );
}

/// Returns a script that counts the processes of the command `name`, including its child.
fn count_processes(name: &str) -> String {
    format!("grep -ls '[/]{name}.begun' /proc/[0-9]*/cmdline | wc -l")
}

#[test]
fn a_command_outlives_the_runtime_but_not_its_client() {
    twin(|side| {
        let id = side.add(&side.run_host_network_pod(), idle("app"));

        // The runtime is killed under the first command, and stopped under the next two.
        begin_exec(side, &id, "killed", "");
        sh("systemctl kill --signal KILL --kill-whom main runtime");
        side.restart();

        begin_exec(side, &id, "stopped", "");
        begin_exec(side, &id, "stopped-terminal", "-it");
        side.restart();
        let code = until("the client ends", || try_sh("grep . /run/stopped.code"));
        side.expect("client's exit code when the runtime stops", code, 1);

        // These commands lose their clients instead.
        for (name, flags) in [("left", ""), ("left-terminal", "-it")] {
            begin_exec(side, &id, name, flags);
            sh(&format!("systemctl kill --signal KILL {name}"));
            eventually("the command is killed", || {
                matches!(side.exec(&id, &count_processes(name)).as_str(), "0" | "1")
            });
        }

        // Whatever has survived now creates its file.
        side.exec(&id, "touch /go");
        for (name, right) in [
            ("killed", "begun child done"),
            ("stopped", "begun child done"),
            ("stopped-terminal", "begun child done"),
            ("left", "begun child"),
            ("left-terminal", "begun child"),
        ] {
            eventually("all of it has ended", || {
                side.exec(&id, &count_processes(name)) == "0"
            });
            side.expect(
                name,
                side.exec(&id, &format!("ls /{name}.* | cut -d . -f 2 | xargs")),
                right,
            );
        }
    });
}
