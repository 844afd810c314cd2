//! A complete flavour, written from `docs/stage1.md` and `proto/stage1.proto` alone.
//!
//! It runs each app in a chroot and logs its standard output. It confines nothing, so it is only
//! for reading and for the tests.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};

/// The parts of the protocol that this flavour uses. A protobuf compiler would generate these.
mod wire {
    use prost::Message;

    #[derive(Message)]
    pub struct Empty {}

    #[derive(Message)]
    pub struct Request {
        #[prost(message, tag = 1)]
        pub watch: Option<Empty>,
        #[prost(message, tag = 2)]
        pub init: Option<Empty>,
        #[prost(message, tag = 3)]
        pub start: Option<App>,
        #[prost(message, tag = 4)]
        pub signal: Option<Signal>,
        #[prost(message, tag = 10)]
        pub kill_pod: Option<Empty>,
    }

    #[derive(Message)]
    pub struct App {
        #[prost(string, tag = 1)]
        pub id: String,
        #[prost(string, tag = 2)]
        pub bundle: String,
        #[prost(string, tag = 3)]
        pub layer_store: String,
        #[prost(string, repeated, tag = 4)]
        pub layers: Vec<String>,
        #[prost(message, tag = 9)]
        pub log: Option<Log>,
    }

    #[derive(Message)]
    pub struct Log {
        #[prost(string, tag = 1)]
        pub directory: String,
        #[prost(string, tag = 2)]
        pub path: String,
    }

    #[derive(Message)]
    pub struct Signal {
        #[prost(string, tag = 1)]
        pub app: String,
        #[prost(int32, tag = 2)]
        pub signal: i32,
    }

    #[derive(Message)]
    pub struct Reply {
        #[prost(message, tag = 1)]
        pub done: Option<Empty>,
        #[prost(message, tag = 2)]
        pub failure: Option<Failure>,
        #[prost(message, tag = 3)]
        pub hello: Option<Hello>,
        #[prost(message, tag = 4)]
        pub status: Option<Status>,
    }

    #[derive(Message)]
    pub struct Failure {
        #[prost(int32, tag = 1)]
        pub code: i32,
        #[prost(string, tag = 2)]
        pub message: String,
    }

    #[derive(Message)]
    pub struct Hello {
        #[prost(uint32, tag = 1)]
        pub version: u32,
        #[prost(int32, tag = 3)]
        pub pid: i32,
    }

    #[derive(Clone, Message)]
    pub struct Status {
        #[prost(string, tag = 1)]
        pub id: String,
        #[prost(int64, tag = 3)]
        pub started_at: i64,
        #[prost(int64, tag = 4)]
        pub finished_at: i64,
        #[prost(int32, tag = 5)]
        pub exit_code: i32,
    }
}

use wire::{App, Empty, Failure, Hello, Reply, Request, Status};

/// The error code for a request that this flavour does not support.
const UNIMPLEMENTED: i32 = 12;
/// A shell script that mounts an app's root and runs the app in it. Its arguments are the bundle,
/// the layers and the app's command line.
const ENTER: &str = concat!(
    "cd \"$1\"; mkdir upper work rootfs\n",
    r#"mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" overlay rootfs; "#,
    r#"shift 2; exec chroot rootfs "$@""#,
);

#[derive(Default)]
struct Pod {
    /// Whether the daemon has sent `init`.
    exists: bool,
    /// The connections that are told of each app's start and exit.
    watchers: Vec<UnixStream>,
    /// The process of each running app, by the app's ID.
    running: HashMap<String, Pid>,
}

fn main() -> Result<()> {
    let pod = Arc::new(Mutex::new(Pod::default()));
    // The daemon passes the listening socket as standard input.
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    for socket in listener.incoming() {
        let socket = socket?;
        let pod = pod.clone();
        std::thread::spawn(move || serve(socket, &pod).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

/// Answers the one request that a connection carries.
fn serve(socket: UnixStream, pod: &Mutex<Pod>) -> Result<()> {
    let request = receive(&socket)?;
    let done = Reply {
        done: Some(Empty {}),
        ..Reply::default()
    };

    if request.watch.is_some() {
        watch(socket, pod)
    } else if request.init.is_some() {
        pod.lock().exists = true;
        send(&socket, &done)
    } else if let Some(app) = request.start {
        run(app, socket, pod)
    } else if let Some(asked) = request.signal {
        if let Some(pid) = pod.lock().running.get(&asked.app) {
            kill(*pid, Signal::try_from(asked.signal)?)?;
        }
        send(&socket, &done)
    } else if request.kill_pod.is_some() {
        // The daemon kills what is left in the pod's cgroup, and reports those apps' exits as
        // unknown.
        std::process::exit(0)
    } else {
        let failure = Failure {
            code: UNIMPLEMENTED,
            message: "the chroot flavour only starts and stops apps".into(),
        };
        let reply = Reply {
            failure: Some(failure),
            ..Reply::default()
        };
        send(&socket, &reply)
    }
}

/// Greets the daemon, and adds its connection to the watchers. Exits if the daemon goes away
/// before it has created the pod.
fn watch(mut socket: UnixStream, pod: &Mutex<Pod>) -> Result<()> {
    let mut locked = pod.lock();
    let hello = Hello {
        version: 1,
        pid: Pid::this().as_raw(),
    };
    let reply = Reply {
        hello: Some(hello),
        ..Reply::default()
    };
    send(&socket, &reply)?;
    locked.watchers.push(socket.try_clone()?);
    drop(locked);

    // This read returns when the daemon has gone.
    let _ = socket.read(&mut [0]);
    if !pod.lock().exists {
        std::process::exit(0);
    }
    Ok(())
}

/// Starts an app, answers the caller, logs the app's output, and reports its exit.
fn run(app: App, caller: UnixStream, pod: &Mutex<Pod>) -> Result<()> {
    let mut command = chroot_command(&app)?;
    let mut log = create_log(&app)?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let pid = Pid::from_raw(child.id().try_into()?);
    pod.lock().running.insert(app.id.clone(), pid);

    let started = Status {
        id: app.id.clone(),
        started_at: now()?,
        ..Status::default()
    };
    let reply = publish_status(&app, &started, pod)?;
    send(&caller, &reply)?;
    drop(caller);

    let stdout = child.stdout.take().context("there is no pipe")?;
    copy_to_log(stdout, &mut log)?;

    let exit = child.wait()?;
    pod.lock().running.remove(&app.id);
    let exit_code = exit
        .code()
        .unwrap_or_else(|| 128 + exit.signal().unwrap_or(0));
    let exited = Status {
        finished_at: now()?,
        exit_code,
        ..started
    };
    publish_status(&app, &exited, pod)?;
    Ok(())
}

/// Returns the command that runs the app in a mount namespace of its own.
fn chroot_command(app: &App) -> Result<Command> {
    let spec: Value = serde_json::from_reader(File::open(format!("{}/config.json", app.bundle))?)?;
    let layers: Vec<_> = app
        .layers
        .iter()
        .rev()
        .map(|layer| format!("{}/{layer}", app.layer_store))
        .collect();

    let mut command = Command::new("unshare");
    // The PATH that systemd gives may lack /bin, where some images have their programs.
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.args(["--mount", "sh", "-ec", ENTER, "-"]);
    command.arg(&app.bundle).arg(layers.join(":"));
    if let Some(args) = spec["process"]["args"].as_array() {
        command.args(args.iter().filter_map(Value::as_str));
    }
    Ok(command)
}

fn create_log(app: &App) -> Result<File> {
    let location = app.log.as_ref().context("the app has no log")?;
    std::fs::create_dir_all(&location.directory)?;
    let path = format!("{}/{}", location.directory, location.path);
    Ok(File::create(path)?)
}

/// Writes each line of output to the log, in CRI's format.
fn copy_to_log(stdout: impl Read, log: &mut File) -> Result<()> {
    for line in BufReader::new(stdout).lines() {
        let date = Command::new("date")
            .args(["--utc", "+%FT%T.%NZ"])
            .output()?;
        let time = String::from_utf8_lossy(&date.stdout);
        writeln!(log, "{} stdout F {}", time.trim(), line?)?;
    }
    Ok(())
}

/// Records a status, sends it to the watchers, and returns the reply that carried it.
fn publish_status(app: &App, status: &Status, pod: &Mutex<Pod>) -> Result<Reply> {
    // Write the status file first. A daemon that is not running learns of the status from there.
    let line = json!({
        "id": status.id,
        "started_at": status.started_at,
        "finished_at": status.finished_at,
        "exit_code": status.exit_code,
    });
    let path = format!("{}/status", app.bundle);
    let mut file = File::options().append(true).create(true).open(path)?;
    write!(file, "\n{line}")?;
    drop(file);

    let reply = Reply {
        status: Some(status.clone()),
        ..Reply::default()
    };
    pod.lock()
        .watchers
        .retain(|watcher| send(watcher, &reply).is_ok());
    Ok(reply)
}

/// Reads a request, which is preceded by its length in four little-endian bytes.
fn receive(mut socket: &UnixStream) -> Result<Request> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length).try_into()?];
    socket.read_exact(&mut bytes)?;
    Ok(Request::decode(bytes.as_slice())?)
}

fn send(mut socket: &UnixStream, reply: &Reply) -> Result<()> {
    let bytes = reply.encode_to_vec();
    let length = u32::try_from(bytes.len())?.to_le_bytes();
    socket.write_all(&[&length[..], &bytes].concat())?;
    Ok(())
}

fn now() -> Result<i64> {
    Ok(std::time::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?)
}
