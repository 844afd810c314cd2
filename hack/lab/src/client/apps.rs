//! The calls that run, inspect and remove apps, and run commands in them.

use tonic::Status;

use super::{Cri, Pod};
use crate::api::*;
use crate::call;
use crate::log::Log;
use crate::shell::until;

impl Cri {
    /// Tries to create an app in a pod, and returns its ID.
    pub fn try_create(&self, pod: &Pod, app: ContainerConfig) -> Result<String, Status> {
        let request = CreateContainerRequest {
            pod_sandbox_id: pod.id.clone(),
            config: Some(app),
            sandbox_config: Some(pod.config.clone()),
        };
        let response = call!(self.runtime.create_container(request))?;
        Ok(response.container_id)
    }

    /// Tries to start an app that has been created.
    pub fn try_start(&self, id: &str) -> Result<(), Status> {
        let request = StartContainerRequest {
            container_id: id.into(),
        };
        call!(self.runtime.start_container(request))?;
        Ok(())
    }

    /// Tries to create and start an app, and returns its ID.
    pub fn try_add(&self, pod: &Pod, app: ContainerConfig) -> Result<String, Status> {
        let id = self.try_create(pod, app)?;
        self.try_start(&id)?;
        Ok(id)
    }

    /// Creates and starts an app, and returns its ID.
    #[track_caller]
    pub fn add(&self, pod: &Pod, app: ContainerConfig) -> String {
        self.try_add(pod, app).unwrap()
    }

    /// Tries to stop an app, which is killed after `timeout` seconds.
    pub fn try_stop(&self, id: &str, timeout: i64) -> Result<(), Status> {
        let request = StopContainerRequest {
            container_id: id.into(),
            timeout,
        };
        call!(self.runtime.stop_container(request))?;
        Ok(())
    }

    /// Stops an app, which is killed after `timeout` seconds.
    #[track_caller]
    pub fn stop(&self, id: &str, timeout: i64) {
        self.try_stop(id, timeout).unwrap();
    }

    /// Tries to change an app's limits. A field that is zero keeps its value.
    pub fn try_resize(&self, id: &str, linux: LinuxContainerResources) -> Result<(), Status> {
        let request = UpdateContainerResourcesRequest {
            container_id: id.into(),
            linux: Some(linux),
            ..Default::default()
        };
        call!(self.runtime.update_container_resources(request)).map(drop)
    }

    /// Tries to change an app's memory limit.
    pub fn try_resize_to_mib(&self, id: &str, mib: i64) -> Result<(), Status> {
        let limits = LinuxContainerResources {
            memory_limit_in_bytes: mib << 20,
            memory_swap_limit_in_bytes: mib << 20,
            ..Default::default()
        };
        self.try_resize(id, limits)
    }

    /// Tries to remove an app.
    pub fn try_remove(&self, id: &str) -> Result<(), Status> {
        let request = RemoveContainerRequest {
            container_id: id.into(),
        };
        call!(self.runtime.remove_container(request))?;
        Ok(())
    }

    /// Removes an app.
    #[track_caller]
    pub fn remove(&self, id: &str) {
        self.try_remove(id).unwrap();
    }

    /// Tries to list the apps of all pods.
    pub fn try_apps(&self) -> Result<Vec<Container>, Status> {
        let request = ListContainersRequest::default();
        let response = call!(self.runtime.list_containers(request))?;
        Ok(response.containers)
    }

    /// Lists the apps of all pods.
    pub fn apps(&self) -> Vec<Container> {
        self.try_apps().unwrap()
    }

    /// Tries to get an app's status.
    pub fn try_status(&self, id: &str) -> Result<ContainerStatus, Status> {
        let request = ContainerStatusRequest {
            container_id: id.into(),
            verbose: false,
        };
        let response = call!(self.runtime.container_status(request))?;
        Ok(response.status.unwrap())
    }

    /// Returns an app's status.
    #[track_caller]
    pub fn status(&self, id: &str) -> ContainerStatus {
        self.try_status(id).unwrap()
    }

    fn try_info(&self, id: &str) -> Result<serde_json::Value, Status> {
        let request = ContainerStatusRequest {
            container_id: id.into(),
            verbose: true,
        };
        let response = call!(self.runtime.container_status(request))?;
        Ok(response.info["info"].parse().unwrap())
    }

    /// Returns what `crictl inspect` shows under `info`.
    pub fn info(&self, id: &str) -> serde_json::Value {
        self.try_info(id).unwrap()
    }

    /// Tries to get an app's PID, which is 0 unless the app is running.
    pub fn try_pid(&self, id: &str) -> Result<i64, Status> {
        self.try_info(id).map(|info| info["pid"].as_i64().unwrap())
    }

    /// Returns the PID of an app, which must be running.
    pub fn pid(&self, id: &str) -> i64 {
        let pid = self.try_pid(id).unwrap();
        // Tests send signals to this PID, so it must never be 0 or 1.
        assert!(pid > 1, "the app {id} is not running");
        pid
    }

    /// Waits until an app has exited, and returns its status.
    #[track_caller]
    pub fn wait_for_exit(&self, id: &str) -> ContainerStatus {
        until("the app exits", || {
            let status = self.status(id);
            if status.state() == ContainerState::ContainerExited {
                Ok(status)
            } else {
                Err(id)
            }
        })
    }

    /// Reads an app's log.
    pub fn log(&self, id: &str) -> Log {
        Log::read(&self.status(id).log_path)
    }

    /// Waits until the standard output in an app's log contains `text`.
    #[track_caller]
    pub fn wait_for_output(&self, id: &str, text: &str) {
        until(&format!("the app says {text:?}"), || {
            if self.log(id).stdout.contains(text) {
                Ok(())
            } else {
                Err(self.log(id))
            }
        });
    }

    /// Runs an app, which must exit with code 0, and then removes it and its log. Returns its
    /// trimmed standard output.
    #[track_caller]
    pub fn output_of(&self, pod: &Pod, app: ContainerConfig) -> String {
        let id = self.add(pod, app);
        let status = self.wait_for_exit(&id);
        let log = self.log(&id);
        assert_eq!(status.exit_code, 0, "{log:?}");
        self.remove(&id);
        std::fs::remove_file(status.log_path).unwrap();
        log.stdout.trim().into()
    }

    /// Tries to run a command in an app with ExecSync. `timeout` is in seconds, and 0 means no
    /// limit.
    pub fn try_exec(
        &self,
        id: &str,
        command: &[&str],
        timeout: i64,
    ) -> Result<ExecSyncResponse, Status> {
        let cmd = command.iter().map(|word| (*word).to_owned()).collect();
        call!(self.runtime.exec_sync(ExecSyncRequest {
            container_id: id.into(),
            cmd,
            timeout
        }))
    }

    /// Runs a script in an app, and returns its trimmed standard output. The script must succeed.
    #[track_caller]
    pub fn exec(&self, id: &str, script: &str) -> String {
        let response = self.try_exec(id, &["sh", "-c", script], 0).unwrap();
        assert_eq!(
            response.exit_code,
            0,
            "{script}: {}",
            String::from_utf8_lossy(&response.stderr)
        );
        String::from_utf8_lossy(&response.stdout).trim().into()
    }
}
