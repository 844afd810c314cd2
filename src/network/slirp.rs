//! Host ports without root. slirp4netns listens on the real host and passes connections to the same port in the pods'
//! namespace, where the portmap plugin takes over. It keeps doing so while the daemon is away.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use protocol::bail_with_code;
use protocol::error::{Code, ContextWithCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::request::Port;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Forward {
    proto: String,
    host_addr: String,
    host_port: u16,
}

pub struct Slirp {
    socket: PathBuf,
    /// By the pod's ID. Each change brings slirp4netns into line with all of it, whatever a crash has left.
    wanted: Mutex<BTreeMap<String, BTreeSet<Forward>>>,
}

impl Slirp {
    pub fn new(socket: PathBuf) -> Self {
        Self {
            socket,
            wanted: Mutex::default(),
        }
    }

    /// Gives each of these pods exactly these ports.
    pub fn set<'a>(&self, pods: impl IntoIterator<Item = (&'a str, &'a [Port])>) -> Result<()> {
        let (mut wanted, mut asked) = (self.wanted.lock(), BTreeSet::new());
        for (pod_id, ports) in pods {
            wanted.remove(pod_id);
            let forwards: BTreeSet<_> = ports.iter().map(Forward::of).collect();
            let mut others = wanted.values().flatten();
            if let Some(taken) = others.find(|it| {
                forwards
                    .iter()
                    .any(|ours| (&ours.proto, ours.host_port) == (&it.proto, it.host_port))
            }) {
                bail_with_code!(
                    AlreadyExists,
                    "another pod has the host port {}",
                    taken.host_port
                );
            }
            asked.extend(forwards.clone());
            wanted.extend((!forwards.is_empty()).then(|| (pod_id.to_owned(), forwards)));
        }
        self.reconcile(wanted.values().flatten().collect(), &asked)
    }

    /// A port that cannot be had is an error only to those who have just `asked` for it.
    fn reconcile(&self, mut missing: BTreeSet<&Forward>, asked: &BTreeSet<Forward>) -> Result<()> {
        let listed = self.call("list_hostfwd", json!({}))?;
        for entry in listed["entries"].as_array().into_iter().flatten() {
            if !missing.remove(&Forward::deserialize(entry)?) {
                self.call("remove_hostfwd", json!({"id": entry["id"]}))?;
            }
        }
        let mut outcome = Ok(());
        for forward in missing {
            let mut arguments = json!(forward);
            arguments["guest_port"] = forward.host_port.into();
            let action = || {
                format!(
                    "listen on {} port {}, which may be in use or below 1024",
                    forward.proto, forward.host_port
                )
            };
            let added = self
                .call("add_hostfwd", arguments)
                .context_with_code(Code::FailedPrecondition, action);
            if asked.contains(forward) {
                outcome = outcome.and(added.map(drop));
            }
        }
        outcome
    }

    fn call(&self, command: &str, arguments: Value) -> Result<Value> {
        let exchange = || -> Result<Value> {
            let (mut socket, mut reply) = (UnixStream::connect(&self.socket)?, Vec::new());
            socket.set_read_timeout(Some(Duration::from_secs(10)))?;
            socket.write_all(
                json!({"execute": command, "arguments": arguments})
                    .to_string()
                    .as_bytes(),
            )?;
            socket.shutdown(std::net::Shutdown::Write)?;
            socket.read_to_end(&mut reply)?;
            let reply: Value = serde_json::from_slice(&reply)?;
            ensure!(
                reply["error"].is_null(),
                "{}",
                reply["error"]["desc"].as_str().unwrap_or_default()
            );
            Ok(reply.get("return").unwrap_or(&reply).clone())
        };
        exchange().context("ask slirp4netns")
    }
}

impl Forward {
    fn of(port: &Port) -> Self {
        let host_addr = if port.host_ip.is_empty() {
            "0.0.0.0".into()
        } else {
            port.host_ip.clone()
        };
        Self {
            proto: port.protocol.clone(),
            host_addr,
            host_port: port.host_port,
        }
    }
}
