//! A small read-only registry on loopback, which can be made to misbehave. It goes by a repository's path alone, so one
//! of them mirrors every host.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::image::{Image, OCI, digest};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With the query.
    pub path: String,
    /// By their lower-case names.
    pub headers: HashMap<String, String>,
    pub body: String,
}

#[derive(Clone, Default)]
pub struct Response {
    /// With 0, the connection is closed in place of an answer.
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Arc<Vec<u8>>,
    /// The connection breaks after this many bytes of the body.
    pub cut_at: Option<usize>,
    /// The body comes a byte at a time, with this pause after each.
    pub trickle: Option<std::time::Duration>,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            body: Arc::new(body.into()),
            ..Self::default()
        }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

type Meddler = Arc<dyn Fn(&Request, Response) -> Response + Send + Sync>;

#[derive(Default)]
struct State {
    /// Media type and content, by digest.
    blobs: HashMap<String, (String, Arc<Vec<u8>>)>,
    /// Digests, by `repository:tag`.
    tags: HashMap<String, String>,
    requests: Vec<Request>,
    meddler: Option<Meddler>,
}

#[derive(Clone)]
pub struct Registry {
    /// `127.0.0.1:PORT`.
    pub host: String,
    state: Arc<Mutex<State>>,
}

impl Registry {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self {
            host: listener.local_addr().unwrap().to_string(),
            state: Arc::default(),
        };
        let server = registry.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(socket));
            }
        });
        registry
    }

    /// `name` is `repository:tag`. Returns the manifest's descriptor.
    pub fn push(&self, name: &str, image: &Image) -> Value {
        let layers: Vec<_> = image
            .layers
            .iter()
            .map(|(media_type, blob)| self.add_blob(media_type, blob))
            .collect();
        let config = self.add_blob(
            &format!("{OCI}.config.v1+json"),
            image.config.to_string().as_bytes(),
        );
        self.push_document(name, json!({"schemaVersion": 2, "mediaType": format!("{OCI}.manifest.v1+json"), "config": config, "layers": layers}))
    }

    pub fn push_index(&self, name: &str, manifests: &[Value]) -> Value {
        self.push_document(
            name,
            json!({"schemaVersion": 2, "mediaType": format!("{OCI}.index.v1+json"), "manifests": manifests}),
        )
    }

    /// A manifest or an index, as it is given.
    pub fn push_document(&self, name: &str, document: Value) -> Value {
        let descriptor = self.add_blob(
            document["mediaType"].as_str().unwrap(),
            document.to_string().as_bytes(),
        );
        self.state
            .lock()
            .unwrap()
            .tags
            .insert(name.into(), descriptor["digest"].as_str().unwrap().into());
        descriptor
    }

    /// Returns its descriptor.
    pub fn add_blob(&self, media_type: &str, content: &[u8]) -> Value {
        let digest = digest(content);
        self.state
            .lock()
            .unwrap()
            .blobs
            .entry(digest.clone())
            .or_insert_with(|| (media_type.into(), Arc::new(content.into())));
        json!({"mediaType": media_type, "digest": digest, "size": content.len()})
    }

    /// From now on `meddler` gets each right answer, and says what is sent instead.
    pub fn meddle(&self, meddler: impl Fn(&Request, Response) -> Response + Send + Sync + 'static) {
        self.state.lock().unwrap().meddler = Some(Arc::new(meddler));
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn serve(&self, mut socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        let mut reader = BufReader::new(socket.try_clone().ok()?);
        loop {
            if !reader.fill_buf().ok()?.first()?.is_ascii_uppercase() {
                // What plain servers say to a client that tries TLS.
                return socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").ok();
            }
            let request = read_request(&mut reader)?;
            let (response, meddler) = {
                let mut state = self.state.lock().unwrap();
                state.requests.push(request.clone());
                (state.answer(&request), state.meddler.clone())
            };
            let response = meddler.map_or(response.clone(), |meddler| meddler(&request, response));
            if response.status == 0 {
                return None;
            }
            let headers: String = response
                .headers
                .iter()
                .map(|(name, value)| format!("{name}: {value}\r\n"))
                .collect();
            let head = format!(
                "HTTP/1.1 {} -\r\nContent-Length: {}\r\n{headers}\r\n",
                response.status,
                response.body.len()
            );
            socket.write_all(head.as_bytes()).ok()?;
            if request.method != "HEAD" {
                let body = &response.body[..response.cut_at.unwrap_or(response.body.len())];
                for piece in body.chunks(response.trickle.map_or(usize::MAX, |_| 1)) {
                    socket.write_all(piece).ok()?;
                    std::thread::sleep(response.trickle.unwrap_or_default());
                }
            }
            response.cut_at.is_none().then_some(())?;
        }
    }
}

impl State {
    fn answer(&self, request: &Request) -> Response {
        let path = request.path.split('?').next().unwrap();
        let wanted = match (
            path.strip_prefix("/v2/")
                .and_then(|rest| rest.rsplit_once("/manifests/")),
            path.rsplit_once('/'),
        ) {
            _ if path == "/v2/" => return Response::new(200, "{}"),
            (Some((repository, tag)), _) if !tag.contains(':') => self
                .tags
                .get(&format!("{repository}:{tag}"))
                .map(String::as_str),
            (_, last) => last.map(|(_, digest)| digest),
        };
        let Some((digest, (media_type, content))) =
            wanted.and_then(|digest| self.blobs.get_key_value(digest))
        else {
            return Response::new(
                404,
                r#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#,
            );
        };
        let from = request.headers.get("range").and_then(|range| {
            range
                .strip_prefix("bytes=")?
                .strip_suffix('-')?
                .parse::<usize>()
                .ok()
        });
        let response = match from {
            Some(from) => Response::new(206, &content[from..]).header(
                "Content-Range",
                format!("bytes {from}-{}/{}", content.len() - 1, content.len()),
            ),
            None => Response {
                status: 200,
                body: content.clone(),
                ..Response::default()
            },
        };
        response
            .header("Content-Type", media_type)
            .header("Docker-Content-Digest", digest)
    }
}

fn read_request(reader: &mut impl BufRead) -> Option<Request> {
    let lines: Vec<_> = reader
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut words = lines.first()?.split(' ').map(String::from);
    let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = headers
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    let mut body = String::new();
    reader
        .take(
            headers
                .get("content-length")
                .map_or(Some(0), |length| length.parse().ok())?,
        )
        .read_to_string(&mut body)
        .ok()?;
    Some(Request {
        method: words.next()?,
        path: words.next()?,
        headers,
        body,
    })
}
