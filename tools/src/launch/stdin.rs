//! Tells whether standard input is a terminal. Behind a launcher it is always a pipe, which a terminal never closes.

use std::{
    fs,
    io::{self, IsTerminal},
};

/// What standard input is connected to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StdinKind {
    Terminal,
    /// A pipe or a file.
    Data,
    /// Either, behind a launcher on another machine.
    Unknown,
}

impl StdinKind {
    pub fn find() -> StdinKind {
        if super::launched().is_none() {
            return if io::stdin().is_terminal() { StdinKind::Terminal } else { StdinKind::Data };
        }
        let Ok(source) = launchers_input() else { return StdinKind::Unknown };
        match source {
            _ if source.starts_with("/dev/pts/") || source.starts_with("/dev/tty") => StdinKind::Terminal,
            // A launcher's daemon has this.
            _ if source == "/dev/null" => StdinKind::Unknown,
            _ => StdinKind::Data,
        }
    }
}

/// What the parent process reads. Only Linux tells.
fn launchers_input() -> io::Result<String> {
    #[cfg(unix)]
    let parent = std::os::unix::process::parent_id();
    #[cfg(not(unix))]
    let parent = 0;
    Ok(fs::read_link(format!("/proc/{parent}/fd/0"))?.to_string_lossy().into_owned())
}
