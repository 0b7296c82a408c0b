//! Running other programs.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};

use crate::paths;

/// A command that starts in the workspace and finds the downloaded tools.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(paths::workspace())
        .env("PATH", paths::search_path())
        .env("WEIR_TOOLS", paths::tools());
    command
}

/// The same command through sudo, unless this is root already.
pub fn as_root(command: Command) -> Result<Command> {
    if fs::metadata("/proc/self")?.uid() == 0 {
        return Ok(command);
    }
    ensure!(
        paths::find_program("sudo").is_some(),
        "{} needs root, and sudo is not installed: run this as root",
        command.get_program().display()
    );
    // sudo empties the environment, so `env` restores the part that matters.
    let own = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    for (mut assignment, value) in settings().chain(own) {
        assignment.extend([OsStr::new("="), &value]);
        sudo.arg(assignment);
    }
    sudo.arg(command.get_program()).args(command.get_args());
    if let Some(directory) = command.get_current_dir() {
        sudo.current_dir(directory);
    }
    Ok(sudo)
}

/// The caller's variables that steer weir and its tests.
pub fn settings() -> impl Iterator<Item = (OsString, OsString)> {
    const PREFIXES: [&str; 5] = ["WEIR_", "RUST_", "PROPTEST_", "INSTA_", "NO_COLOR"];
    env::vars_os().filter(|(name, _)| {
        name == "CI" || PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
    })
}

pub trait Run {
    /// Fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;

    /// The standard output of a program that succeeds.
    fn read(&mut self) -> Result<String>;

    /// What a program makes of its input.
    fn filter(&mut self, input: &[u8]) -> Result<Vec<u8>>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", line(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", line(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stdout(Stdio::piped())
            .output()
            .with_context(|| format!("cannot start `{}`", line(self)))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed: {}", line(self), complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn filter(&mut self, input: &[u8]) -> Result<Vec<u8>> {
        let child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start `{}`", line(self)))?;
        let mut pipe = child.stdin.take().context("the input is a pipe")?;
        let output = thread::scope(|scope| {
            // A program that stops reading early fails, and its status says so.
            scope.spawn(move || pipe.write_all(input));
            child.wait_with_output()
        })?;
        ensure!(output.status.success(), "`{}` failed ({})", line(self), output.status);
        Ok(output.stdout)
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// A program in the background, which is killed when this is dropped.
pub struct Daemon(Child);

impl Daemon {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let log = fs::File::options().create(true).append(true).open(log)?;
        Self::in_view(command.stdout(log.try_clone()?).stderr(log))
    }

    /// Leaves the program's output on the terminal.
    pub fn in_view(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start `{}`", line(command)))?))
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_none())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Neither can fail for a child of our own.
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn announce(step: &str) {
    eprintln!("==> {step}");
}

/// One word, as a shell reads it.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::{Run, command, quote};

    #[test]
    fn a_quoted_word_reaches_the_command_unchanged() {
        let word = "it's $HOME, `id` \"a b\"\n\\*";
        let script = format!("printf %s {}", quote(word));
        assert_eq!(command("sh").args(["-c", &script]).read().unwrap(), word);
    }
}
