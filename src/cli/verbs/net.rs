//! `nacelle net` shapes a pod's traffic.

use std::num::ParseFloatError;
use std::time::Duration;

use anyhow::Result;

use crate::admin::api::Shaping;
use crate::cli::support::{self, Cli, names, units};

/// The verbs of `nacelle net`.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Slow down, delay or drop a running pod's traffic, in place of any earlier shaping
    #[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
    Shape {
        pod: String,
        /// Such as 10mbit
        #[arg(long, group = "what", value_parser = units::parse_rate)]
        rate: Option<u64>,
        /// Such as 100ms, for each direction; the kernel needs netem
        #[arg(long, group = "what", value_parser = humantime::parse_duration)]
        delay: Option<Duration>,
        /// Such as 5%; the kernel needs netem
        #[arg(long, group = "what", value_parser = parse_percent)]
        loss: Option<f64>,
        /// Take the shaping away
        #[arg(long, group = "what", conflicts_with_all = ["rate", "delay", "loss"])]
        clear: bool,
        /// As the pod sees it
        #[arg(long, default_value = "both", value_parser = ["in", "out", "both"])]
        direction: String,
    },
}

/// Replaces the pod's shaping. `--clear` needs no code, since it leaves every value at zero.
pub async fn run(cli: &Cli, verb: Verb) -> Result<()> {
    let Verb::Shape {
        pod,
        rate,
        delay,
        loss,
        direction,
        ..
    } = verb;

    let mut client = cli.connect().await?;
    let pods = support::list_pods(&mut client, false).await?;
    let shaping = Shaping {
        id: names::find_pod(&pods, &pod)?.id.clone(),
        inward: direction != "out",
        outward: direction != "in",
        bits_per_second: rate.unwrap_or(0),
        delay_microseconds: delay.unwrap_or_default().as_micros().try_into()?,
        loss_percent: loss.unwrap_or(0.0),
    };
    client.shape(shaping).await?;
    Ok(())
}

fn parse_percent(text: &str) -> Result<f64, ParseFloatError> {
    text.trim_end_matches('%').parse()
}
