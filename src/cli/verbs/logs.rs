//! `nacelle logs`. It reads the files, so it needs no daemon.

use std::collections::VecDeque;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::json;

use crate::admin::api::App;
use crate::cli::support::log::{Line, Reader};
use crate::cli::support::{Format, Shell, names, print_bytes};
use crate::support::text;

#[derive(clap::Args)]
pub struct Arguments {
    /// An app, or a pod for all of its apps
    name: String,
    /// Go on until the apps have exited
    #[arg(short, long)]
    follow: bool,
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

struct Source {
    app: App,
    reader: Reader,
    ahead: Option<Line>,
}

pub async fn run(shell: &Shell, arguments: Arguments) -> Result<()> {
    let pods = shell.pods(false).await?;
    let (pod, app) = names::pod_or_app(&pods, &arguments.name)?;
    let source = |app: &App| Source {
        app: app.clone(),
        reader: Reader::new(&app.log_path),
        ahead: None,
    };
    let mut sources: Vec<_> = app
        .map_or_else(|| names::current(pod), |app| vec![app])
        .into_iter()
        .map(source)
        .collect();
    let (mut tail, mut held) = (arguments.tail, VecDeque::new());
    loop {
        let is_one = app.is_some() || sources.len() == 1;
        while let Some((name, line)) = earliest(&mut sources)? {
            held.extend(
                arguments
                    .since
                    .as_ref()
                    .is_none_or(|since| line.time >= *since)
                    .then_some((name, line)),
            );
            match tail {
                Some(tail) => drop(held.drain(..held.len().saturating_sub(tail))),
                None => held
                    .drain(..)
                    .try_for_each(|(name, line)| write(shell, &arguments, &name, is_one, line))?,
            }
        }
        tail = None;
        held.drain(..)
            .try_for_each(|(name, line)| write(shell, &arguments, &name, is_one, line))?;
        if !arguments.follow || sources.iter().all(|source| source.app.state == "exited") {
            return Ok(());
        }

        tokio::time::sleep(Duration::from_millis(200)).await;
        let apps = shell
            .look(false)
            .await?
            .0
            .into_iter()
            .find(|now| now.id == pod.id)
            .map(|now| now.apps)
            .unwrap_or_default();
        for source in &mut sources {
            source.app.state = apps
                .iter()
                .find(|now| now.id == source.app.id)
                .map_or("exited", |now| &now.state)
                .into();
        }
        let is_new = |now: &&App| {
            app.is_none()
                && now.state != "exited"
                && sources.iter().all(|source| source.app.id != now.id)
        };
        let added: Vec<_> = apps.iter().filter(is_new).map(source).collect();
        sources.extend(added);
    }
}

fn earliest(sources: &mut [Source]) -> Result<Option<(String, Line)>> {
    for source in sources.iter_mut().filter(|source| source.ahead.is_none()) {
        source.ahead = source.reader.next(source.app.state == "exited")?;
    }
    let first = sources
        .iter_mut()
        .filter(|source| source.ahead.is_some())
        .min_by_key(|source| source.ahead.as_ref().map(|line| line.time.clone()));
    Ok(first.and_then(|source| Some((source.app.name.clone(), source.ahead.take()?))))
}

/// One app's bytes go out as they came, each to its own stream.
fn write(
    shell: &Shell,
    arguments: &Arguments,
    app: &str,
    is_one: bool,
    Line {
        time,
        is_stderr,
        mut text,
    }: Line,
) -> Result<()> {
    if shell.format == Format::Json {
        let stream = if is_stderr { "stderr" } else { "stdout" };
        return shell.show_next(
            &json!({"time": time, "app": app, "stream": stream, "text": String::from_utf8_lossy(&text)}),
            String::new,
        );
    }
    let mut prefix = if arguments.timestamps {
        format!("{time} ")
    } else {
        String::new()
    };
    if !is_one {
        prefix += &format!("{} | ", text::printable(app));
        text.extend((!text.ends_with(b"\n")).then_some(b'\n'));
    }
    let bytes = [prefix.as_bytes(), &text].concat();
    if is_stderr && is_one {
        Ok(std::io::stderr().write_all(&bytes)?)
    } else {
        print_bytes(&bytes)
    }
}

fn parse_since(text: &str) -> Result<String> {
    let ago = || {
        SystemTime::now()
            .checked_sub(humantime::parse_duration(text).ok()?)
            .map(|time| time.max(SystemTime::UNIX_EPOCH))
    };
    let time = ago()
        .or_else(|| humantime::parse_rfc3339_weak(text).ok())
        .context("write it like 10m or 2026-01-31T12:00:00Z")?;
    Ok(humantime::format_rfc3339_nanos(time).to_string())
}
