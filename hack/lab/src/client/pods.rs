//! The calls that run, inspect and remove pods.

use tonic::Status;

use super::{Cri, Pod};
use crate::api::*;
use crate::call;

impl Cri {
    /// Tries to start a pod with the default runtime handler.
    pub fn try_run_pod(&self, config: PodSandboxConfig) -> Result<Pod, Status> {
        self.try_run_pod_as("", config)
    }

    /// Tries to start a pod with the runtime handler `handler`, such as `kvm`.
    pub fn try_run_pod_as(&self, handler: &str, config: PodSandboxConfig) -> Result<Pod, Status> {
        let request = RunPodSandboxRequest {
            config: Some(config.clone()),
            runtime_handler: handler.into(),
        };
        let response = call!(self.runtime.run_pod_sandbox(request))?;
        Ok(Pod {
            id: response.pod_sandbox_id,
            config,
        })
    }

    /// Starts a pod with the default runtime handler.
    #[track_caller]
    pub fn run_pod(&self, config: PodSandboxConfig) -> Pod {
        self.try_run_pod(config).unwrap()
    }

    /// Tries to stop a pod.
    pub fn try_stop_pod(&self, id: &str) -> Result<(), Status> {
        let request = StopPodSandboxRequest {
            pod_sandbox_id: id.into(),
        };
        call!(self.runtime.stop_pod_sandbox(request))?;
        Ok(())
    }

    /// Tries to stop a pod and then to remove it, as kubelet does.
    pub fn try_remove_pod(&self, id: &str) -> Result<(), Status> {
        self.try_stop_pod(id)?;
        let request = RemovePodSandboxRequest {
            pod_sandbox_id: id.into(),
        };
        call!(self.runtime.remove_pod_sandbox(request))?;
        Ok(())
    }

    /// Stops and removes a pod.
    #[track_caller]
    pub fn remove_pod(&self, id: &str) {
        self.try_remove_pod(id).unwrap();
    }

    /// Lists all pods.
    pub fn pods(&self) -> Vec<PodSandbox> {
        let request = ListPodSandboxRequest::default();
        call!(self.runtime.list_pod_sandbox(request)).unwrap().items
    }

    /// Tries to get a pod's status.
    pub fn try_pod_status(&self, id: &str) -> Result<PodSandboxStatus, Status> {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: id.into(),
            verbose: false,
        };
        let response = call!(self.runtime.pod_sandbox_status(request))?;
        Ok(response.status.unwrap())
    }

    /// Returns a pod's status.
    #[track_caller]
    pub fn pod_status(&self, pod: &Pod) -> PodSandboxStatus {
        self.try_pod_status(&pod.id).unwrap()
    }

    /// Returns whether the pod is ready.
    pub fn is_ready(&self, pod: &Pod) -> bool {
        self.pod_status(pod).state() == PodSandboxState::SandboxReady
    }

    /// Returns the pod's first IP address.
    pub fn address(&self, pod: &Pod) -> String {
        self.pod_status(pod).network.unwrap().ip
    }

    /// Returns the PID of the pod's supervisor, which must be running.
    pub fn supervisor_pid(&self, pod: &Pod) -> i64 {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: pod.id.clone(),
            verbose: true,
        };
        let response = call!(self.runtime.pod_sandbox_status(request)).unwrap();
        let info: serde_json::Value = response.info["info"].parse().unwrap();
        let pid = info["pid"].as_i64().unwrap();
        // Tests send signals to this PID, so it must never be 0 or 1.
        assert!(pid > 1, "the pod {} has no supervisor", pod.id);
        pid
    }
}
