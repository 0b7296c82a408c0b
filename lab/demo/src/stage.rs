//! Runs the tour's commands as a visitor would type them, and prints them.

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use weir_lab::{Host, Lab, tools};

use super::is_interrupted;

pub struct Stage<'a> {
    pub lab: &'a Lab,
    /// A script: `on HOST COMMAND...` runs a command on one of the lab's hosts.
    pub on: PathBuf,
    has_colour: bool,
}

impl<'a> Stage<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let on = lab.folder().join("on");
        fs::write(&on, entry_script(lab)?)?;
        fs::set_permissions(&on, fs::Permissions::from_mode(0o755))?;
        let has_colour = io::stdout().is_terminal()
            && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Ok(Self { lab, on, has_colour })
    }

    pub fn chapter(&self, title: &str) -> Result<()> {
        ensure!(!is_interrupted(), "interrupted");
        print(&format!("\n{}", self.styled("1", &format!("== {title}"))));
        Ok(())
    }

    pub fn say(&self, text: &str) {
        print(&self.styled("0", text));
    }

    pub fn prompt(&self, host: &Host, command: &str) {
        print(&format!("\n    {}", self.styled("36", &format!("{}$ {command}", host.name))));
    }

    pub fn show_output(&self, output: &str) {
        for line in output.lines() {
            self.say(format!("    {line}").trim_end());
        }
    }

    /// Shows a shell command and its output, which must contain `expected`.
    pub fn run(&self, host: &Host, command: &str, expected: &[&str]) -> Result<()> {
        self.prompt(host, command);
        let output = self.command(host, command).output().context("cannot run a shell")?;
        let output = String::from_utf8_lossy(&output.stdout);
        self.show_output(&output);
        if !output.is_empty() {
            self.say("");
        }
        for text in expected {
            ensure!(output.contains(text), "`{command}` should have printed {text:?}");
        }
        Ok(())
    }

    /// A shell command on `host`, with its errors among its output.
    pub fn command(&self, host: &Host, command: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.arg(&self.on).args([&host.name, "sh", "-c", &format!("exec 2>&1; {command}")]);
        // Ctrl-C lets the command finish, and then stops the tour.
        shell.stdin(Stdio::null()).process_group(0);
        shell
    }

    fn styled(&self, code: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_owned() }
    }
}

/// A reader that has gone away is no reason to stop before the clean-up.
pub fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn entry_script(lab: &Lab) -> Result<String> {
    let hosts: Vec<&Host> =
        [&lab.client, &lab.router, &lab.n1, &lab.n2].into_iter().chain(lab.pods()).collect();
    let cases: Vec<_> = hosts
        .iter()
        .map(|host| {
            let [cgroup, network, mounts] =
                [host.cgroup().to_owned(), host.netns(), host.mount_namespace()]
                    .map(|path| path.display().to_string());
            format!("{}) cgroup='{cgroup}' net={network} mount={mounts} ;;", host.name)
        })
        .collect();
    let names: Vec<_> = hosts.iter().map(|host| &*host.name).collect();
    let weir = tools::weir();
    Ok(format!(
        r#"#!/bin/sh -e
case "$1" in
{cases}
*) echo "usage: $0 {names} [COMMAND...]" >&2; exit 2 ;;
esac
export WEIR_PIN_DIR='{pins}' WEIR_CGROUP_ROOT='{cgroup}' NODE_NAME="$1" PATH="{programs}:$PATH:/usr/sbin:/sbin"
unset http_proxy HTTP_PROXY all_proxy ALL_PROXY
shift
echo $$ > "$cgroup/cgroup.procs"
exec nsenter --net="$net" --mount="$mount" env --chdir='{folder}' "${{@:-sh}}"
"#,
        cases = cases.join("\n"),
        names = names.join("|"),
        pins = lab.n1.pin_dir().display(),
        cgroup = lab.n1.cgroup_root().display(),
        programs = weir.parent().context("weir is in a folder")?.display(),
        folder = lab.folder().display(),
    ))
}
