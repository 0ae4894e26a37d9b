//! Mount flags, split as mount(2) wants them. They can hold secrets, so no message quotes them.

use std::ffi::CString;

use rustix::mount::MountFlags;

use super::fault::{Result, fault};

/// The flags that the kernel handles for every filesystem: the word that sets each, and the one that clears it.
const GENERIC: [(&str, &str, MountFlags); 12] = [
    ("ro", "rw", MountFlags::RDONLY),
    ("nosuid", "suid", MountFlags::NOSUID),
    ("nodev", "dev", MountFlags::NODEV),
    ("noexec", "exec", MountFlags::NOEXEC),
    ("noatime", "atime", MountFlags::NOATIME),
    ("nodiratime", "diratime", MountFlags::NODIRATIME),
    ("relatime", "norelatime", MountFlags::RELATIME),
    ("strictatime", "nostrictatime", MountFlags::STRICTATIME),
    ("lazytime", "nolazytime", MountFlags::LAZYTIME),
    ("sync", "async", MountFlags::SYNCHRONOUS),
    ("nosymfollow", "symfollow", MountFlags::NOSYMFOLLOW),
    ("silent", "loud", MountFlags::SILENT),
];

/// What only fstab and mount(8) know, and people copy from there.
const FSTAB_ONLY: [&str; 5] = ["defaults", "auto", "noauto", "nofail", "_netdev"];

pub struct Flags {
    pub generic: MountFlags,
    for_filesystem: String,
}

impl Flags {
    pub fn parse(flags: &[String]) -> Flags {
        let mut parsed = Flags { generic: MountFlags::empty(), for_filesystem: String::new() };
        for word in flags.iter().flat_map(|flag| flag.split(',')).map(str::trim) {
            match GENERIC.iter().find(|(set, clear, _)| word == *set || word == *clear) {
                Some((set, _, flag)) => parsed.generic.set(*flag, word == *set),
                None if word.is_empty() || word.starts_with("x-") || FSTAB_ONLY.contains(&word) => {}
                None => parsed.for_filesystem.extend([",", word]),
            }
        }
        parsed
    }

    pub fn read_only(&self) -> bool {
        self.generic.contains(MountFlags::RDONLY)
    }

    /// Whether anything but `ro` is asked for.
    pub fn any_option(&self) -> bool {
        !self.generic.difference(MountFlags::RDONLY).is_empty() || !self.for_filesystem.is_empty()
    }

    /// The data argument of mount(2): our own option, then the user's.
    pub fn data(&self, own: &str) -> Result<CString> {
        CString::new([own, &self.for_filesystem].concat())
            .map_err(|_| fault!(INVALID_ARGUMENT, "a mount flag holds a NUL"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_word_wins_and_the_rest_goes_to_the_filesystem() {
        let flags = Flags::parse(
            &["ro, noatime", "defaults,nofail,x-gvfs-hide", "commit=30,", "rw", "discard"].map(String::from),
        );
        assert_eq!(flags.generic, MountFlags::NOATIME);
        assert_eq!(flags.data("nouuid").unwrap().to_str(), Ok("nouuid,commit=30,discard"));
        assert!(!Flags::parse(&["ro".into()]).any_option());
        assert!(Flags::parse(&["a\0".into()]).data("nouuid").is_err());
    }
}
