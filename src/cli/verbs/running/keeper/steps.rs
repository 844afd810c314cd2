//! Works out and does what a pod's plan asks for next.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::libc::SIGKILL;

use super::{Keeper, PlannedApp, Role};
use crate::admin::api::{App, Id, Pod, Renewal};
use crate::cli::support::Client;
use crate::cli::verbs::running::pods;

/// An app that has run for this long begins again with the first pause.
const STEADY: Duration = Duration::from_secs(600);

/// What follows a step.
pub enum Next {
    /// Another, after the pod's next event or after this long.
    Wait(Duration),
    Done,
}

/// Where one app stands after a step.
enum Progress {
    /// It waits for the apps before it.
    Held,
    Running,
    /// It is restarted after this long.
    Pausing(Duration),
    Succeeded,
    Failed,
}

impl Keeper {
    /// Starts the apps that need not wait for another.
    pub async fn start_what_is_due(&mut self, client: &mut Client) -> Result<()> {
        if let Some(pod) = pods::get(client, &self.pod_id).await? {
            self.advance_apps(client, &pod).await?;
        }
        Ok(())
    }

    pub(super) async fn step(&mut self, client: &mut Client) -> Result<Next> {
        let Some(pod) = pods::get(client, &self.pod_id).await? else {
            return Ok(Next::Done);
        };
        // `nacelle restart -f` may have replaced it.
        if let Ok(Some(plan)) = self.home.plan() {
            self.plan = plan;
        }
        self.exit_code = self.plan.exit_code(&pod).or(self.exit_code);

        if pod.state == "ready" {
            if let Next::Wait(pause) = self.advance_apps(client, &pod).await? {
                return Ok(Next::Wait(pause));
            }
            let grace_seconds = self.plan.grace_seconds;
            pods::stop_sidecars(client, &pod, &self.plan, grace_seconds, Instant::now()).await?;
        }
        pods::stop(client, &pod.id, 0).await?;

        if let Some(pod) = pods::get(client, &pod.id).await? {
            self.exit_code = self.plan.exit_code(&pod).or(self.exit_code);
            for app in pod.apps.iter().filter(|_| self.printers.is_some()) {
                pods::note_out_of_memory(&format!("the app {}", app.name), app);
            }
        }
        if self.plan.remove {
            pods::remove(client, &pod.id).await?;
        }
        Ok(Next::Done)
    }

    async fn advance_apps(&mut self, client: &mut Client, pod: &Pod) -> Result<Next> {
        self.stopped
            .retain(|id| pod.apps.iter().any(|app| app.id == *id));
        let mut pause = Duration::MAX;
        let mut may_start = true;
        let mut has_work = false;

        for planned in self.plan.apps.clone() {
            let Some(app) = pods::latest(pod, &planned.name) else {
                continue;
            };
            let progress = self.advance(client, &planned, app, may_start).await?;
            if let Progress::Pausing(time_left) = progress {
                pause = pause.min(time_left);
            }
            match (planned.role, progress) {
                (Role::Init, Progress::Failed) => return Ok(Next::Done),
                (Role::Sidecar, Progress::Held | Progress::Pausing(_)) => may_start = false,
                (Role::Sidecar, _) | (_, Progress::Succeeded | Progress::Failed) => {}
                (Role::Init, _) => (may_start, has_work) = (false, true),
                (Role::Main, _) => has_work = true,
            }
        }

        let is_added = |app: &&App| {
            self.plan
                .apps
                .iter()
                .all(|planned| planned.name != app.name)
        };
        has_work |= pod
            .apps
            .iter()
            .filter(is_added)
            .any(|app| app.state == "running");
        Ok(if has_work {
            Next::Wait(pause)
        } else {
            Next::Done
        })
    }

    async fn advance(
        &mut self,
        client: &mut Client,
        planned: &PlannedApp,
        app: &App,
        may_start: bool,
    ) -> Result<Progress> {
        if let Some(request) = &app.stop_request
            && (request.grace_seconds != 0 || request.signal == SIGKILL)
        {
            self.stopped.insert(app.id.clone());
        }
        match app.state.as_str() {
            "created" if may_start => return self.start(client, app.id.clone()).await,
            "created" => return Ok(Progress::Held),
            "running" => return Ok(Progress::Running),
            _ => {}
        }

        let restarts = self.restarts.entry(app.name.clone()).or_default();
        restarts.note_ended(app.attempt);
        if self.stopped.contains(&app.id)
            || !planned.restart.follows(app.exit_code, restarts.total())
        {
            return Ok(if app.exit_code == 0 {
                Progress::Succeeded
            } else {
                Progress::Failed
            });
        }
        if app.started_at != 0 && between(app.started_at, app.finished_at) >= STEADY {
            restarts.note_steady();
        }
        let time_left = restarts
            .pause()
            .saturating_sub(between(app.finished_at, protocol::now()));
        if !time_left.is_zero() {
            return Ok(Progress::Pausing(time_left));
        }

        let renewal = Renewal {
            id: app.id.clone(),
            replacement: None,
        };
        restarts.expect_next();
        let next = client.renew_app(renewal).await?.into_inner();
        self.start(client, next.id).await
    }

    async fn start(&mut self, client: &mut Client, id: String) -> Result<Progress> {
        if let Some(printers) = &mut self.printers {
            printers.start(client, &self.pod_id, id).await?;
        } else {
            client.start_app(Id { id }).await?;
        }
        Ok(Progress::Running)
    }
}

fn between(start: i64, end: i64) -> Duration {
    Duration::from_nanos(end.saturating_sub(start).try_into().unwrap_or(0))
}
