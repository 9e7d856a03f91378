//! A file being written, which leaves nothing behind unless it is finished.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::{Builder, NamedTempFile};

const SUFFIX: &str = ".partial";
/// Less the process's umask.
const MODE: u32 = 0o666;

pub enum Partial {
    /// It has no name, so the system frees it however the process ends.
    Unnamed(File),
    /// For file systems that have no such files. A signal leaves this one behind.
    Named(NamedTempFile),
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The only path by which an unnamed file can be given a name.
fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Partial {
    pub fn beside(path: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::open(folder_of(path), flags, Mode::from_raw_mode(MODE)).map(File::from) {
            Ok(file) if handle(&file).exists() => Ok(Self::Unnamed(file)),
            _ => Builder::new()
                .suffix(SUFFIX)
                .permissions(Permissions::from_mode(MODE))
                .tempfile_in(folder_of(path))
                .map(Self::Named),
        }
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Unnamed(file) => file,
            Self::Named(named) => named.as_file(),
        }
    }

    /// Puts it at `path`, in place of any file there.
    pub fn finish(self, path: &Path) -> io::Result<()> {
        self.file().sync_all()?;
        let named = match self {
            Self::Named(named) => named.into_temp_path(),
            // A link cannot replace a file, so it is made under another name first.
            Self::Unnamed(file) => {
                let link =
                    |name: &Path| Ok(rustix::fs::linkat(CWD, handle(&file), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
                Builder::new().suffix(SUFFIX).make_in(folder_of(path), link)?.into_temp_path()
            }
        };
        Ok(named.persist(path)?)
    }
}
