//! The kernel's limits on this process, and what the agent can do within them.

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::limits::{LEAST_ADDRESS_SPACE, LEAST_OPEN_FILES, OPEN_FILES, OWN_OPEN_FILES, WAITING_CLIENTS};

const MORE_FILES: &str = "raise it with `ulimit -n`, or LimitNOFILE= in the unit";

/// `None` is no limit.
#[derive(Clone, Copy, Default)]
pub struct ResourceLimits {
    files: Option<u64>,
    address_space: Option<u64>,
    /// Since Linux 4.7 it counts every private mapping, and so the stacks of threads.
    data: Option<u64>,
}

impl ResourceLimits {
    pub fn current() -> Self {
        let [files, address_space, data] =
            [Resource::Nofile, Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
        Self { files, address_space, data }
    }

    /// Takes as many open files as the agent can use and the hard limit allows.
    pub fn raised() -> Self {
        let mut files = getrlimit(Resource::Nofile);
        if files.current.is_some_and(|current| current < OPEN_FILES) {
            files.current = Some(files.maximum.map_or(OPEN_FILES, |maximum| maximum.min(OPEN_FILES)));
            let _the_check_tells = setrlimit(Resource::Nofile, files);
        }
        Self::current()
    }

    /// Refuses limits under which the agent would start, and then hang or abort.
    pub fn check(self) -> Result<(), String> {
        if let Some(files) = self.files.filter(|files| *files < LEAST_OPEN_FILES) {
            return Err(format!(
                "the limit on open files (RLIMIT_NOFILE) is {files}, and berth needs {LEAST_OPEN_FILES} file \
                 descriptors; {MORE_FILES}"
            ));
        }
        for (limit, name, cure) in [
            (self.address_space, "address space (RLIMIT_AS)", "`ulimit -v`, or LimitAS="),
            (self.data, "data (RLIMIT_DATA)", "`ulimit -d`, or LimitDATA="),
        ] {
            if let Some(bytes) = limit.filter(|bytes| *bytes < LEAST_ADDRESS_SPACE) {
                return Err(format!(
                    "the limit on {name} is {} MiB, and berth needs {} MiB, mostly for stacks that it never fills; \
                     raise it with {cure} in the unit. To bound the memory in use, set MemoryMax=",
                    bytes >> 20,
                    LEAST_ADDRESS_SPACE >> 20
                ));
            }
        }
        Ok(())
    }

    /// Each may hold a socket, and together they must leave the descriptors that their own work needs.
    pub fn waiting_clients(self) -> usize {
        let spare = self.files.map_or(u64::MAX, |files| (files - files / 4).saturating_sub(OWN_OPEN_FILES));
        usize::try_from(spare).map_or(WAITING_CLIENTS, |spare| spare.min(WAITING_CLIENTS))
    }

    /// Says so if fewer clients can wait than usual.
    pub fn shortage(self) -> Option<String> {
        let (files, clients) = (self.files?, self.waiting_clients());
        (clients < WAITING_CLIENTS)
            .then(|| format!("the limit of {files} open files lets only {clients} requests wait at once; {MORE_FILES}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_files(files: u64) -> ResourceLimits {
        ResourceLimits { files: Some(files), ..ResourceLimits::default() }
    }

    #[test]
    fn fewer_files_let_fewer_clients_wait() {
        let clients = [LEAST_OPEN_FILES, 1024, OPEN_FILES, u64::MAX].map(|files| with_files(files).waiting_clients());
        assert_eq!(clients, [8, 728, WAITING_CLIENTS, WAITING_CLIENTS]);
        assert!(with_files(1024).shortage().is_some() && with_files(OPEN_FILES).shortage().is_none());
    }

    #[test]
    fn each_limit_is_refused_only_below_its_least() {
        let none = ResourceLimits::default();
        for short in [0, 1] {
            let bytes = Some(LEAST_ADDRESS_SPACE - short);
            let (address_space, data) =
                (ResourceLimits { address_space: bytes, ..none }, ResourceLimits { data: bytes, ..none });
            for limits in [with_files(LEAST_OPEN_FILES - short), address_space, data] {
                assert_eq!(limits.check().is_ok(), short == 0);
            }
        }
    }
}
