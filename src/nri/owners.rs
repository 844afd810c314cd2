//! Remembers which plugin has set which field during one event. Two plugins may not set the same
//! field, unless the second removes the first one's entry.

use anyhow::Result;
use protocol::bail_with_code;

use super::api::{self, Field};
use super::removed_key;

/// The owners of the fields of all apps, in the form in which validators get them.
#[derive(Clone, Default)]
pub struct Owners(pub api::OwningPlugins);

/// Takes the fields of one app for one plugin.
struct Claims<'a> {
    fields: &'a mut api::FieldOwners,
    plugin: &'a str,
}

impl Owners {
    /// Gives `plugin` the fields that it adjusts in a new app. Fails if another plugin has one.
    pub fn claim_adjustment(
        &mut self,
        app_id: &str,
        plugin: &str,
        adjustment: &api::ContainerAdjustment,
    ) -> Result<()> {
        self.claims(app_id, plugin).adjustment(adjustment)
    }

    /// Gives `plugin` the limits that it updates in an app. Fails if another plugin has one.
    pub fn claim_resources(
        &mut self,
        app_id: &str,
        plugin: &str,
        resources: &api::LinuxResources,
    ) -> Result<()> {
        self.claims(app_id, plugin).resources(resources)
    }

    fn claims<'a>(&'a mut self, app_id: &str, plugin: &'a str) -> Claims<'a> {
        Claims {
            fields: self.0.owners.entry(app_id.into()).or_default(),
            plugin,
        }
    }
}

impl Claims<'_> {
    fn adjustment(&mut self, adjustment: &api::ContainerAdjustment) -> Result<()> {
        let api::ContainerAdjustment {
            annotations,
            mounts,
            env,
            hooks,
            linux,
            rlimits,
            cdi_devices,
            args,
        } = adjustment;

        self.entries(Field::Annotations, annotations.keys())?;
        self.entries(Field::Mounts, mounts.iter().map(|mount| &mount.destination))?;
        self.entries(Field::Env, env.iter().map(|variable| &variable.key))?;
        self.entries(Field::Rlimits, rlimits.iter().map(|limit| &limit.r#type))?;
        self.entries(Field::CdiDevices, cdi_devices.iter().map(|cdi| &cdi.name))?;

        // An empty first argument is how a plugin overrides another's arguments.
        if args.first().is_some_and(String::is_empty) {
            self.release(Field::Args);
        }
        self.whole(Field::Args, !args.is_empty())?;

        // Hooks are only ever added, so they can have several owners.
        if hooks
            .as_ref()
            .is_some_and(|hooks| *hooks != api::Hooks::default())
        {
            let owners = self
                .fields
                .simple
                .entry(Field::OciHooks.into())
                .or_default();
            if !owners.is_empty() {
                owners.push(',');
            }
            owners.push_str(self.plugin);
        }
        match linux {
            Some(linux) => self.linux(linux),
            None => Ok(()),
        }
    }

    fn linux(&mut self, linux: &api::LinuxContainerAdjustment) -> Result<()> {
        self.entries(Field::Devices, linux.devices.iter().map(|node| &node.path))?;
        self.entries(Field::Sysctl, linux.sysctl.keys())?;
        self.entries(Field::LinuxNetDevices, linux.net_devices.keys())?;
        self.whole(Field::OomScoreAdj, linux.oom_score_adj.is_some())?;
        self.whole(Field::IoPriority, linux.io_priority.is_some())?;
        self.whole(Field::SeccompPolicy, linux.seccomp_policy.is_some())?;
        self.whole(Field::LinuxSched, linux.scheduler.is_some())?;
        self.whole(Field::MemoryPolicy, linux.memory_policy.is_some())?;

        if let Some(rdt) = &linux.rdt {
            for (field, is_set) in [
                (Field::RdtClosId, rdt.clos_id.is_some()),
                (Field::RdtSchemata, rdt.schemata.is_some()),
                (Field::RdtEnableMonitoring, rdt.enable_monitoring.is_some()),
            ] {
                if rdt.remove {
                    self.release(field);
                }
                self.whole(field, is_set)?;
            }
        }
        match &linux.resources {
            Some(resources) => self.resources(resources),
            None => Ok(()),
        }
    }

    /// Takes the limits that have an effect. See [`super::resources::to_patch`] for the others.
    fn resources(&mut self, resources: &api::LinuxResources) -> Result<()> {
        if let Some(memory) = &resources.memory {
            self.whole(Field::MemLimit, memory.limit.is_some())?;
        }
        if let Some(cpu) = &resources.cpu {
            self.whole(Field::CpuShares, cpu.shares.is_some())?;
            self.whole(Field::CpuQuota, cpu.quota.is_some())?;
            self.whole(Field::CpuPeriod, cpu.period.is_some())?;
            self.whole(Field::CpuSetCpUs, !cpu.cpus.is_empty())?;
            self.whole(Field::CpuSetMems, !cpu.mems.is_empty())?;
        }
        self.whole(Field::PidsLimit, resources.pids.is_some())?;
        self.whole(Field::RdtClass, resources.rdt_class.is_some())?;

        let page_sizes = resources.hugepage_limits.iter();
        self.entries(
            Field::HugepageLimits,
            page_sizes.map(|limit| &limit.page_size),
        )?;
        self.entries(Field::CgroupsUnified, resources.unified.keys())
    }

    /// Takes a field that has one value, if the plugin sets it.
    fn whole(&mut self, field: Field, is_set: bool) -> Result<()> {
        if !is_set {
            return Ok(());
        }
        let earlier = self.fields.simple.insert(field.into(), self.plugin.into());
        check_free(earlier, self.plugin, field.as_str_name())
    }

    fn release(&mut self, field: Field) {
        let mark = format!("-{}", self.plugin);
        self.fields.simple.insert(field.into(), mark);
    }

    /// Takes some entries of a list or a map. Removals count first, wherever they are among `keys`.
    fn entries<'k>(
        &mut self,
        field: Field,
        keys: impl Iterator<Item = &'k String> + Clone,
    ) -> Result<()> {
        if keys.clone().next().is_none() {
            return Ok(());
        }
        let owners = &mut self.fields.compound.entry(field.into()).or_default().owners;
        for key in keys.clone().filter_map(|key| removed_key(key)) {
            owners.insert(key.into(), format!("-{}", self.plugin));
        }
        for key in keys.filter(|key| removed_key(key).is_none()) {
            let earlier = owners.insert(key.clone(), self.plugin.into());
            let name = format!("{} {key:.200}", field.as_str_name());
            check_free(earlier, self.plugin, &name)?;
        }
        Ok(())
    }
}

fn check_free(earlier_owner: Option<String>, plugin: &str, field: &str) -> Result<()> {
    if let Some(other) = earlier_owner
        && other != plugin
        && removed_key(&other).is_none()
    {
        bail_with_code!(
            FailedPrecondition,
            "it sets {field}, which the plugin {other} has set too"
        );
    }
    Ok(())
}
