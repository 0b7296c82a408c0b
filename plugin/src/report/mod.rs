//! `kubectl weir report`: the nodes' reports as one archive.

mod archive;

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use tempfile::{NamedTempFile, TempPath};

use self::archive::Archive;
use crate::ask::{self, Answers, ParallelFlag, Question};
use crate::cluster::Cluster;
use crate::duration;
use crate::exit::Exit;
use crate::output::{Format, Page, Render, plural};
use crate::unanswered::{Failure, Reason};

#[derive(clap::Args)]
#[command(after_help = "\
The archive has a folder for each node, and an index. It has no credentials, but it does name
Services and the addresses of clients and pods.

Examples:
  kubectl weir report shop/web
  kubectl weir report --node worker-1 --file - > report.tar.gz")]
pub struct Args {
    /// The Services or addresses to explain
    #[arg(value_name = "[NAMESPACE/]NAME|IP:PORT")]
    subjects: Vec<String>,
    /// The archive to make, or - for standard output [default: weir-report-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How long each node may take; one part of its report may take a quarter of that
    #[arg(long, value_name = "DURATION", default_value = "4m", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    limit: ParallelFlag,
}

impl Args {
    fn question(&self, namespace: Option<&str>) -> Question {
        let timeout = format!("--timeout={}", duration::format(self.timeout / 4));
        let mut arguments = vec!["report".into(), "--file=-".into(), timeout, "--".into()];
        arguments.extend(self.subjects.iter().map(|subject| {
            let namespace = namespace.filter(|_| is_bare_name(subject));
            namespace.map_or_else(|| subject.clone(), |it| format!("{it}/{subject}"))
        }));
        Question { arguments, parallel: self.limit.parallel, timeout: self.timeout }
    }
}

/// Whether it is `NAME[:PORT]`, and not an address or a name with its namespace.
fn is_bare_name(subject: &str) -> bool {
    !subject.contains(['/', '.', '[']) && subject.parse::<Ipv6Addr>().is_err()
}

pub async fn run(
    args: &Args,
    namespace: Option<&str>,
    cluster: &Cluster,
    format: Format,
) -> Result<Exit> {
    let time = Timestamp::now();
    let folder = format!("weir-report-{}", time.strftime("%Y%m%dT%H%M%SZ"));
    let path = args.file.clone().unwrap_or_else(|| format!("{folder}.tar.gz").into());
    let draft = prepare(&path, format)?;
    let fleet = cluster.find(format).await?;
    let answers = args.question(namespace).ask(&cluster.kubectl, fleet, format, Spool::of).await;

    let index = Index { time, answers: &answers };
    let has_reports = !answers.answered.is_empty();
    let summary =
        Summary { file: has_reports.then(|| path.display().to_string()), answers: &answers };
    if let Some(draft) = draft {
        if has_reports {
            index.write(draft.as_file(), folder, format).await?;
            let context = || format!("cannot make {}", path.display());
            draft.persist_noclobber(&path).map_err(|it| it.error).with_context(context)?;
        }
        format.print(&summary)?;
    } else {
        if has_reports {
            index.write(io::stdout(), folder, format).await?;
        }
        format.show(&summary)?.lines().for_each(|line| format.remark(line));
    }
    Ok(answers.exit(false))
}

/// Checks the archive's place before any node is asked. Returns a draft beside it, which only its
/// owner can read, or `None` for standard output.
fn prepare(path: &Path, format: Format) -> Result<Option<NamedTempFile>> {
    if path == Path::new("-") {
        ensure!(format.is_text(), "--file - leaves no room on standard output for --output");
        ensure!(!io::stdout().is_terminal(), "the archive is not for a terminal: redirect it");
        return Ok(None);
    }
    let name = path.display();
    ensure!(path.symlink_metadata().is_err(), "{name} exists; --file names another place, or -");
    let draft = NamedTempFile::new_in(path.parent().unwrap_or(path));
    Ok(Some(draft.with_context(|| format!("cannot make {name}"))?))
}

/// A node's archive, checked. It waits on disk, since a cluster's would not fit in memory.
#[derive(Serialize)]
struct Spool {
    #[serde(skip)]
    path: TempPath,
    files: Vec<String>,
}

impl Spool {
    fn of(output: &Output) -> Result<Self, Failure> {
        ask::succeeded(output)?;
        let files = archive::check(&output.stdout[..]).map_err(|error| {
            Reason::BadAnswer.because(format!("its archive is refused: {error:#}"))
        })?;
        let path = NamedTempFile::new().map(NamedTempFile::into_temp_path);
        let path = path.and_then(|path| fs::write(&path, &output.stdout).map(|()| path));
        let path = path.map_err(|error| {
            Reason::ExecFailed.because(format!("cannot keep its archive in $TMPDIR: {error}"))
        })?;
        Ok(Self { path, files })
    }
}

/// `index.txt` and `index.json`.
#[derive(Serialize)]
struct Index<'a> {
    time: Timestamp,
    #[serde(flatten)]
    answers: &'a Answers<Spool>,
}

impl Index<'_> {
    async fn write(&self, to: impl Write, folder: String, format: Format) -> Result<()> {
        let mut archive = Archive::new(BufWriter::new(to), folder, self.time);
        archive.add("index.txt", &Format::Wide.show(self)?)?;
        archive.add("index.json", &Format::Json.show(self)?)?;
        let answered = &self.answers.answered;
        let progress = format.progress("Merging the reports", Some(answered.len()));
        for (agent, spool) in progress.wrap_iter(answered.iter()) {
            let context = || format!("cannot add the report of {}", agent.node);
            let report = File::open(&spool.path).with_context(context)?;
            archive.add_node(&agent.node, report).with_context(context)?;
            // Lets Ctrl-C in.
            tokio::task::yield_now().await;
        }
        archive.finish()
    }
}

impl Render for Index<'_> {
    const KIND: &'static str = "ClusterReportIndex";

    fn render(&self, page: &mut Page) {
        page.line(format!("kubectl weir {}, {:.0}", env!("CARGO_PKG_VERSION"), self.time));
        page.line("Each folder's own index.txt says how its files were made.");
        page.blank();
        let rows = self.answers.answered.iter().map(|(agent, spool)| {
            let folder = format!("{}/{}", archive::NODES, agent.node);
            [folder, agent.pod.clone(), agent.image.clone(), spool.files.join(" ")]
        });
        page.table(&["FOLDER", "POD", "IMAGE", "FILES"], rows);
        self.answers.render_unanswered(page);
    }
}

#[derive(Serialize)]
struct Summary<'a> {
    /// `None` if no node answered.
    file: Option<String>,
    #[serde(flatten)]
    answers: &'a Answers<Spool>,
}

impl Render for Summary<'_> {
    const KIND: &'static str = "ClusterReport";

    fn render(&self, page: &mut Page) {
        self.answers.render_unanswered(page);
        let nodes = plural(self.answers.answered.len(), "node");
        page.line(match self.file.as_deref() {
            Some("-") => format!("Wrote the reports of {nodes}."),
            Some(file) => format!("Wrote the reports of {nodes} to {file}."),
            None => "No node answered, so no archive was written.".into(),
        });
    }
}
