//! Translates containers' requests and limits.

use anyhow::Result;

use super::Container;
use super::field::Field;
use crate::admin::api::{NewApp, NewPod};
use crate::support::number::scale_decimal;

const MILLI: u64 = 1000;
/// The kernel's least quota and its range of weights, as kubelet keeps to them.
const LEAST_MILLICPUS: u64 = 10;
const LEAST_SHARES: u64 = 2;
const MOST_SHARES: u64 = 262_144;

/// Returns a quantity such as `1.5Gi` or `100m` in thousandths, or `None` if it is absent.
fn thousandths(field: &Field<'_>) -> Result<Option<u64>> {
    if !field.is_set() {
        return Ok(None);
    }
    match parse(&field.scalar()?) {
        Some(value) => Ok(Some(value)),
        None => Err(field.error("must be a quantity such as 500m, 2 or 64Mi")),
    }
}

fn parse(text: &str) -> Option<u64> {
    let end = text
        .find(|letter: char| letter.is_ascii_alphabetic())
        .unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let power_of =
        |suffixes: [&'static str; 6]| (1..).zip(suffixes).find(|(_, known)| *known == suffix);

    let factor = if suffix == "m" {
        return scale_decimal(number, 1);
    } else if suffix.is_empty() {
        1
    } else if let Some((power, _)) = power_of(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        1024_u128.pow(power)
    } else if let Some((power, _)) = power_of(["k", "M", "G", "T", "P", "E"]) {
        1000_u128.pow(power)
    } else {
        10_u128.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?
    };
    scale_decimal(number, factor.checked_mul(MILLI.into())?)
}

/// Returns a size in bytes, which is 0 if it is absent.
pub fn bytes(field: &Field<'_>) -> Result<u64> {
    Ok(thousandths(field)?.unwrap_or(0).div_ceil(MILLI))
}

/// Returns a container's request and limit for a resource, in thousandths. The request defaults to
/// the limit.
fn request_and_limit(container: &Field<'_>, resource: &str) -> Result<(u64, u64)> {
    let resources = container.get("resources")?;
    let limit = thousandths(&resources.get("limits")?.get(resource)?)?.unwrap_or(0);
    let field = resources.get("requests")?.get(resource)?;
    let request = thousandths(&field)?.unwrap_or(limit);
    if limit != 0 && request > limit {
        return Err(field.error("is more than the limit"));
    }
    Ok((request, limit))
}

/// Sets an app's limits, and its weight by the CPU that it requests.
pub fn apply(container: &Field<'_>, app: &mut NewApp) -> Result<()> {
    let (request, limit) = request_and_limit(container, "cpu")?;
    if limit != 0 {
        app.millicpus = limit.max(LEAST_MILLICPUS);
    }
    app.cpu_shares = (request.saturating_mul(1024) / MILLI).clamp(LEAST_SHARES, MOST_SHARES);
    app.memory_limit = request_and_limit(container, "memory")?.1.div_ceil(MILLI);
    Ok(())
}

/// Checks that the pod's requests fit this machine, and gives a virtual machine its size.
pub fn size_pod(spec: &Field<'_>, containers: &[Container], pod: &mut NewPod) -> Result<()> {
    for resource in ["cpu", "memory"] {
        let mut total = 0_u64;
        for container in spec.get("containers")?.items()? {
            total = total.saturating_add(request_and_limit(&container, resource)?.0);
            if total > capacity(resource) {
                let field = container.get("resources")?.get("requests")?.get(resource)?;
                return Err(field.error("makes the pod ask for more than this machine has"));
            }
        }
    }

    for Container { request, .. } in containers {
        pod.memory_limit = pod.memory_limit.saturating_add(request.memory_limit);
        pod.millicpus = pod.millicpus.saturating_add(request.millicpus);
    }
    Ok(())
}

/// Returns how much of a resource this machine has, in thousandths.
fn capacity(resource: &str) -> u64 {
    let amount = if resource == "cpu" {
        std::thread::available_parallelism().map_or(1, |count| count.get() as u64)
    } else {
        let info = rustix::system::sysinfo();
        info.totalram.saturating_mul(info.mem_unit.into())
    };
    amount.saturating_mul(MILLI)
}

/// Returns the value that a `resourceFieldRef` names. `own` is the container that it is in, if any.
pub fn value(spec: &Field<'_>, own: Option<&Field<'_>>, reference: &Field<'_>) -> Result<String> {
    let name = reference.get("containerName")?;
    let mut container = own.filter(|_| !name.is_set()).cloned();
    for key in ["initContainers", "containers"] {
        for other in spec.get(key)?.items()? {
            if other.get("name")?.text()? == name.text()? {
                container = Some(other);
            }
        }
    }
    let container = container.ok_or_else(|| name.error("must name a container"))?;

    let choices = [
        "limits.cpu",
        "limits.memory",
        "requests.cpu",
        "requests.memory",
    ];
    let field = reference.get("resource")?;
    let (kind, resource) = field
        .choice(&choices)?
        .split_once('.')
        .ok_or_else(|| field.error("is required"))?;
    let amount = match (kind, request_and_limit(&container, resource)?) {
        ("requests", (request, _)) => request,
        (_, (_, 0)) => capacity(resource),
        (_, (_, limit)) => limit,
    };
    let divisor = thousandths(&reference.get("divisor")?)?.filter(|divisor| *divisor != 0);
    Ok(amount.div_ceil(divisor.unwrap_or(MILLI)).to_string())
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn quantities_are_read_as_kubernetes_writes_them() {
        let good = ["250m", "0.5", "2", "1.5Ki", "1M", "12e3"].map(parse);
        assert_eq!(
            good,
            [250, 500, 2000, 1_536_000, 1_000_000_000, 12_000_000].map(Some)
        );
        assert_eq!(
            ["", "-1", "1K", "1MB", "Mi", "9Ei", "1e99"].map(parse),
            [None; 7]
        );
    }
}
