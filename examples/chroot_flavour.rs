//! A whole flavour, written from `docs/stage1.md` and `proto/stage1.proto` alone. It runs each app in a chroot and logs
//! its standard output. It confines nothing, so it is for reading and for the tests.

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

/// The parts of the protocol that this flavour uses. A protobuf compiler would make these.
#[rustfmt::skip]
mod wire {
    use prost::Message;

    #[derive(Message)] pub struct Empty {}
    #[derive(Message)] pub struct Request {
        #[prost(message, tag = 1)] pub watch: Option<Empty>,
        #[prost(message, tag = 2)] pub init: Option<Empty>,
        #[prost(message, tag = 3)] pub start: Option<App>,
        #[prost(message, tag = 4)] pub signal: Option<Signal>,
        #[prost(message, tag = 10)] pub kill_pod: Option<Empty>,
    }
    #[derive(Message)] pub struct App {
        #[prost(string, tag = 1)] pub id: String,
        #[prost(string, tag = 2)] pub bundle: String,
        #[prost(string, tag = 3)] pub layer_store: String,
        #[prost(string, repeated, tag = 4)] pub layers: Vec<String>,
        #[prost(message, tag = 9)] pub log: Option<Log>,
    }
    #[derive(Message)] pub struct Log { #[prost(string, tag = 1)] pub directory: String, #[prost(string, tag = 2)] pub path: String }
    #[derive(Message)] pub struct Signal { #[prost(string, tag = 1)] pub app: String, #[prost(int32, tag = 2)] pub signal: i32 }
    #[derive(Message)] pub struct Reply {
        #[prost(message, tag = 1)] pub done: Option<Empty>,
        #[prost(message, tag = 2)] pub failure: Option<Failure>,
        #[prost(message, tag = 3)] pub hello: Option<Hello>,
        #[prost(message, tag = 4)] pub status: Option<Status>,
    }
    #[derive(Message)] pub struct Failure { #[prost(int32, tag = 1)] pub code: i32, #[prost(string, tag = 2)] pub message: String }
    #[derive(Message)] pub struct Hello { #[prost(uint32, tag = 1)] pub version: u32, #[prost(int32, tag = 3)] pub pid: i32 }
    #[derive(Clone, Message)] pub struct Status {
        #[prost(string, tag = 1)] pub id: String,
        #[prost(int64, tag = 3)] pub started_at: i64,
        #[prost(int64, tag = 4)] pub finished_at: i64,
        #[prost(int32, tag = 5)] pub exit_code: i32,
    }
}
use wire::{App, Empty, Failure, Hello, Reply, Request, Status};

const UNIMPLEMENTED: i32 = 12;
const ENTER: &str = r#"cd "$1"; mkdir upper work rootfs
mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" overlay rootfs; shift 2; exec chroot rootfs "$@""#;

#[derive(Default)]
struct Pod {
    exists: bool,
    watchers: Vec<UnixStream>,
    running: HashMap<String, Pid>,
}

fn main() -> Result<()> {
    let pod = Arc::new(Mutex::new(Pod::default()));
    for socket in UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?).incoming() {
        let (socket, pod) = (socket?, pod.clone());
        std::thread::spawn(move || serve(socket, &pod).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

fn serve(mut socket: UnixStream, pod: &Mutex<Pod>) -> Result<()> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length).try_into()?];
    socket.read_exact(&mut bytes)?;
    let done = Reply {
        done: Some(Empty {}),
        ..Reply::default()
    };
    match Request::decode(bytes.as_slice())? {
        Request { watch: Some(_), .. } => {
            let mut locked = pod.lock();
            send(
                &socket,
                &Reply {
                    hello: Some(Hello {
                        version: 1,
                        pid: Pid::this().as_raw(),
                    }),
                    ..Reply::default()
                },
            )?;
            locked.watchers.push(socket.try_clone()?);
            drop(locked);
            // This returns when the daemon has gone.
            let _ = socket.read(&mut [0]);
            if pod.lock().exists {
                Ok(())
            } else {
                std::process::exit(0)
            }
        }
        Request { init: Some(_), .. } => {
            pod.lock().exists = true;
            send(&socket, &done)
        }
        Request {
            start: Some(app), ..
        } => run(app, socket, pod),
        Request {
            signal: Some(asked),
            ..
        } => {
            pod.lock()
                .running
                .get(&asked.app)
                .map(|pid| kill(*pid, Signal::try_from(asked.signal)?))
                .transpose()?;
            send(&socket, &done)
        }
        // The daemon kills what is left in the pod's cgroup, and reports those apps' exits as unknown.
        Request {
            kill_pod: Some(_), ..
        } => std::process::exit(0),
        _ => {
            let failure = Failure {
                code: UNIMPLEMENTED,
                message: "the chroot flavour only starts and stops apps".into(),
            };
            send(
                &socket,
                &Reply {
                    failure: Some(failure),
                    ..Reply::default()
                },
            )
        }
    }
}

fn run(app: App, caller: UnixStream, pod: &Mutex<Pod>) -> Result<()> {
    let spec: Value = serde_json::from_reader(File::open(format!("{}/config.json", app.bundle))?)?;
    let args = spec["process"]["args"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    let layers: Vec<_> = app
        .layers
        .iter()
        .rev()
        .map(|layer| format!("{}/{layer}", app.layer_store))
        .collect();
    let location = app.log.as_ref().context("the app has no log")?;
    std::fs::create_dir_all(&location.directory)?;
    let mut log = File::create(format!("{}/{}", location.directory, location.path))?;
    let mut command = Command::new("unshare");
    command
        .args([
            "--mount",
            "sh",
            "-ec",
            ENTER,
            "-",
            &app.bundle,
            &layers.join(":"),
        ])
        .args(args);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    pod.lock()
        .running
        .insert(app.id.clone(), Pid::from_raw(child.id().try_into()?));

    // On disk first: a daemon that is away learns of it from there.
    let announce = |status: &Status| -> Result<Reply> {
        let Status {
            id,
            started_at,
            finished_at,
            exit_code,
        } = status;
        let line = json!({"id": id, "started_at": started_at, "finished_at": finished_at, "exit_code": exit_code});
        write!(
            File::options()
                .append(true)
                .create(true)
                .open(format!("{}/status", app.bundle))?,
            "\n{line}"
        )?;
        let reply = Reply {
            status: Some(status.clone()),
            ..Reply::default()
        };
        pod.lock()
            .watchers
            .retain(|watcher| send(watcher, &reply).is_ok());
        Ok(reply)
    };
    let status = Status {
        id: app.id.clone(),
        started_at: now()?,
        ..Status::default()
    };
    send(&caller, &announce(&status)?)?;
    drop(caller);
    for line in BufReader::new(child.stdout.take().context("there is no pipe")?).lines() {
        let time = Command::new("date")
            .args(["--utc", "+%FT%T.%NZ"])
            .output()?
            .stdout;
        writeln!(
            log,
            "{} stdout F {}",
            String::from_utf8_lossy(&time).trim(),
            line?
        )?;
    }
    let exit = child.wait()?;
    pod.lock().running.remove(&app.id);
    let exit_code = exit
        .code()
        .unwrap_or_else(|| 128 + exit.signal().unwrap_or(0));
    announce(&Status {
        finished_at: now()?,
        exit_code,
        ..status
    })
    .map(drop)
}

fn send(mut socket: &UnixStream, reply: &Reply) -> Result<()> {
    let bytes = reply.encode_to_vec();
    Ok(socket.write_all(&[&u32::try_from(bytes.len())?.to_le_bytes()[..], &bytes].concat())?)
}

fn now() -> Result<i64> {
    Ok(std::time::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?)
}
