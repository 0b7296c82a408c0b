//! Merges the nodes' archives. Only the names and contents of plain files are taken from them, so
//! no node can write outside its folder when the result is unpacked.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use tar::{EntryType, Header};

/// The folder of the nodes' folders.
pub const NODES: &str = "nodes";

/// The most that one node's archive may unpack to.
const LARGEST: u64 = 1 << 30;
const MOST_FILES: usize = 1000;
const CANNOT_WRITE: &str = "cannot write the archive";

pub struct Archive<W: Write> {
    tar: tar::Builder<GzEncoder<W>>,
    folder: String,
    time: Timestamp,
}

impl<W: Write> Archive<W> {
    pub fn new(to: W, folder: String, time: Timestamp) -> Self {
        Self { tar: tar::Builder::new(GzEncoder::new(to, Compression::default())), folder, time }
    }

    pub fn add(&mut self, path: &str, text: &str) -> Result<()> {
        self.append(path, text.len() as u64, text.as_bytes())
    }

    pub fn add_node(&mut self, node: &str, report: impl Read) -> Result<()> {
        ensure!(is_plain(node), "its name cannot be a folder's");
        each_file(report, |name, size, content| {
            self.append(&format!("{NODES}/{node}/{name}"), size, content)
        })
    }

    pub fn finish(self) -> Result<()> {
        let to = self.tar.into_inner().and_then(GzEncoder::finish);
        to.and_then(|mut to| to.flush()).context(CANNOT_WRITE)
    }

    fn append(&mut self, path: &str, size: u64, content: impl Read) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.time.as_second().unsigned_abs());
        let path = format!("{}/{path}", self.folder);
        self.tar.append_data(&mut header, path, content).context(CANNOT_WRITE)
    }
}

/// Reads a node's archive to its end, and returns the names of its files.
pub fn check(report: impl Read) -> Result<Vec<String>> {
    let mut names = Vec::new();
    each_file(report, |name, size, content| {
        ensure!(io::copy(content, &mut io::sink())? == size, "{name} is cut short");
        ensure!(names.len() < MOST_FILES, "it has more than {MOST_FILES} files");
        names.push(name.to_owned());
        Ok(())
    })?;
    ensure!(!names.is_empty(), "it has no files");
    Ok(names)
}

/// Gives each file's name within the archive's top folder, its size and its content.
fn each_file(
    report: impl Read,
    mut visit: impl FnMut(&str, u64, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let mut tar = tar::Archive::new(GzDecoder::new(report).take(LARGEST));
    for entry in tar.entries()? {
        let mut entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => continue,
            kind => ensure!(kind.is_file(), "{path} is not a plain file"),
        }
        let name = path.split_once('/').filter(|_| path.split('/').all(is_plain));
        let (_, name) = name.with_context(|| format!("{path} is not a plain path in a folder"))?;
        visit(name, entry.size(), &mut entry)?;
    }
    // gzip's checksum comes last.
    let mut rest = tar.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    ensure!(rest.limit() > 0, "it unpacks to more than {} MiB", LARGEST >> 20);
    Ok(())
}

/// Whether it is one part of a path on every system.
fn is_plain(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The path goes into the header unchecked.
    fn report(path: &str, kind: EntryType) -> Vec<u8> {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4777);
        header.set_size(2);
        header.set_cksum();
        let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        tar.append(&header, &b"ok"[..]).unwrap();
        tar.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn a_file_goes_into_its_nodes_folder_without_its_mode() {
        let (report, mut merged) = (report("top/status.txt", EntryType::Regular), Vec::new());
        let mut archive = Archive::new(&mut merged, "all".into(), Timestamp::UNIX_EPOCH);
        archive.add_node("n1", &report[..]).unwrap();
        assert!(archive.add_node("..", &report[..]).is_err());
        archive.finish().unwrap();

        let mut tar = tar::Archive::new(GzDecoder::new(&merged[..]));
        let members = tar.entries().unwrap().map(Result::unwrap).map(|entry| {
            let (path, mode) = (entry.path().unwrap().into_owned(), entry.header().mode().unwrap());
            (path, mode, io::read_to_string(entry).unwrap())
        });
        assert_eq!(
            members.collect::<Vec<_>>(),
            [("all/nodes/n1/status.txt".into(), 0o600, "ok".into())]
        );
    }

    #[test]
    fn members_that_could_leave_their_folder_are_refused() {
        for path in ["top/../../x", "/etc/x", "../x", "top//x", r"top/..\x", "top/\u{1b}[2J", "x"] {
            let error = check(&report(path, EntryType::Regular)[..]).unwrap_err();
            assert_eq!(error.to_string(), format!("{path} is not a plain path in a folder"));
        }
        for kind in [EntryType::Symlink, EntryType::Link, EntryType::Char, EntryType::Fifo] {
            let error = check(&report("top/x", kind)[..]).unwrap_err();
            assert_eq!(error.to_string(), "top/x is not a plain file");
        }
    }

    #[test]
    fn an_archive_that_is_cut_short_anywhere_is_refused() {
        let whole = report("top/x", EntryType::Regular);
        assert_eq!(check(&whole[..]).unwrap(), ["x"]);
        for length in 0..whole.len() {
            assert!(check(&whole[..length]).is_err(), "{length} of {} bytes", whole.len());
        }
    }
}
