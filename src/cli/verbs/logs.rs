//! `nacelle logs` prints the output of apps. It reads their files, so it needs no daemon.

use std::collections::{HashSet, VecDeque};
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::admin::api::{App, Pod};
use crate::cli::support::log::{Line, Reader};
use crate::cli::support::{Cli, Format, names, print_bytes, units};
use crate::support::text;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The arguments of `nacelle logs`.
#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod for all of its apps
    name: String,
    /// Go on until the apps have exited
    #[arg(short, long)]
    follow: bool,
    /// Print the attempt before the last restart
    #[arg(short, long)]
    previous: bool,
    /// Begin with only this many of the last lines
    #[arg(long, value_name = "LINES")]
    tail: Option<usize>,
    /// Leave out what is older than this, such as 10m or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<String>,
    /// Put its time before each line
    #[arg(short, long)]
    timestamps: bool,
}

/// One app's log.
struct Source {
    app: App,
    reader: Reader,
    /// A line that has been read, and that waits for the earlier lines of other apps.
    next_line: Option<Line>,
}

impl Source {
    fn new(app: &App) -> Self {
        Self {
            app: app.clone(),
            reader: Reader::new(&app.log_path),
            next_line: None,
        }
    }

    fn has_exited(&self) -> bool {
        self.app.state == "exited"
    }
}

/// Prints the logs, merged in order of time.
pub async fn run(cli: &Cli, arguments: Arguments) -> Result<()> {
    let pods = cli.pods(false).await?;
    let (pod, named_app) = names::find_pod_or_app(&pods, &arguments.name)?;
    let mut apps = match named_app {
        Some(app) => vec![app],
        None => names::current_apps(pod),
    };
    if arguments.previous {
        let previous = |app| names::previous_attempt(&pods, pod, app);
        apps = apps.into_iter().filter_map(previous).collect();
        ensure!(
            !apps.is_empty(),
            "{} has no earlier attempt",
            arguments.name
        );
    }
    let mut sources: Vec<_> = apps.into_iter().map(Source::new).collect();
    end_unstarted(&mut sources, pod);
    let mut known_ids: HashSet<_> = pod.apps.iter().map(|app| app.id.clone()).collect();

    // `--tail` applies only to the lines that are there at the start.
    let mut tail = arguments.tail;
    loop {
        print_new_lines(cli, &arguments, &mut sources, tail.take())?;
        if !arguments.follow || sources.iter().all(Source::has_exited) {
            return Ok(());
        }

        tokio::time::sleep(POLL_INTERVAL).await;
        let pod = current_pod(cli, &pod.id).await?;
        update_states(&mut sources, &pod.apps);
        for app in &pod.apps {
            if named_app.is_none() && known_ids.insert(app.id.clone()) {
                sources.push(Source::new(app));
            }
        }
        end_unstarted(&mut sources, &pod);
    }
}

/// Prints the lines that have not been read yet, or only the last `tail` of them.
fn print_new_lines(
    cli: &Cli,
    arguments: &Arguments,
    sources: &mut [Source],
    tail: Option<usize>,
) -> Result<()> {
    let is_only_app = sources.len() == 1;
    let mut last_lines = VecDeque::new();

    while let Some((app, line)) = take_earliest(sources)? {
        if let Some(since) = &arguments.since
            && line.time < *since
        {
            continue;
        }
        if let Some(tail) = tail {
            last_lines.push_back((app, line));
            if last_lines.len() > tail {
                last_lines.pop_front();
            }
        } else {
            print_line(cli, arguments, &app, is_only_app, line)?;
        }
    }

    for (app, line) in last_lines {
        print_line(cli, arguments, &app, is_only_app, line)?;
    }
    Ok(())
}

/// Returns the pod as it is now, or an empty one if it has been removed.
async fn current_pod(cli: &Cli, pod_id: &str) -> Result<Pod> {
    let (pods, _) = cli.pods_quietly(false).await?;
    let found = pods.into_iter().find(|pod| pod.id == pod_id);
    Ok(found.unwrap_or_default())
}

/// Copies the apps' states to their sources. An app that has been removed counts as exited.
fn update_states(sources: &mut [Source], apps: &[App]) {
    for source in sources {
        source.app.state = match apps.iter().find(|app| app.id == source.app.id) {
            Some(app) => app.state.clone(),
            None => "exited".into(),
        };
    }
}

/// Counts the apps that have not started as exited, if their pod has ended.
fn end_unstarted(sources: &mut [Source], pod: &Pod) {
    for source in sources {
        if source.app.state == "created" && pod.state != "ready" {
            source.app.state = "exited".into();
        }
    }
}

/// Returns the earliest unread line of any source, with the name of its app.
fn take_earliest(sources: &mut [Source]) -> Result<Option<(String, Line)>> {
    for source in sources.iter_mut() {
        if source.next_line.is_none() {
            source.next_line = source.reader.next(source.has_exited())?;
        }
    }

    let earliest = sources
        .iter_mut()
        .filter(|source| source.next_line.is_some())
        .min_by_key(|source| source.next_line.as_ref().map(|line| line.time.clone()));
    let Some(source) = earliest else {
        return Ok(None);
    };
    let app = source.app.name.clone();
    Ok(source.next_line.take().map(|line| (app, line)))
}

/// Prints a line. With only one app, it goes to the stream that it came from. With several, it gets
/// its app's name and goes to standard output. Its bytes are unchanged, except on a terminal.
fn print_line(
    cli: &Cli,
    arguments: &Arguments,
    app: &str,
    is_only_app: bool,
    line: Line,
) -> Result<()> {
    if cli.format == Format::Json {
        let stream = if line.is_stderr { "stderr" } else { "stdout" };
        let text = String::from_utf8_lossy(&line.text);
        let data = json!({"time": line.time, "app": app, "stream": stream, "text": text});
        return cli.show_next(&data, String::new);
    }

    let mut prefix = String::new();
    let mut content = line.text;
    if arguments.timestamps {
        prefix += &format!("{} ", line.time);
    }
    if !is_only_app {
        prefix += &format!("{} | ", text::printable(app));
        if !content.ends_with(b"\n") {
            content.push(b'\n');
        }
    }

    let mut bytes = [prefix.as_bytes(), &content].concat();
    if line.is_stderr && is_only_app {
        if std::io::stderr().is_terminal() {
            bytes = for_terminal(&bytes);
        }
        return Ok(std::io::stderr().write_all(&bytes)?);
    }
    if std::io::stdout().is_terminal() {
        bytes = for_terminal(&bytes);
    }
    print_bytes(&bytes)
}

/// Makes a line printable, but keeps its tabs and its end.
fn for_terminal(line: &[u8]) -> Vec<u8> {
    let line = String::from_utf8_lossy(line);
    let content = line.trim_end_matches(['\r', '\n']);
    let columns: Vec<_> = content.split('\t').map(text::printable).collect();
    let mut shown = columns.join("\t");
    if line.ends_with('\n') {
        shown.push('\n');
    }
    shown.into_bytes()
}

/// Parses a duration or a time, and returns the time as the log writes it.
fn parse_since(text: &str) -> Result<String> {
    Ok(humantime::format_rfc3339_nanos(units::parse_time(text)?).to_string())
}
