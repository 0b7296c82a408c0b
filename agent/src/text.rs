//! Reads text files as people save them: UTF-8, or UTF-16 with a byte order mark, with any kind of
//! line ending.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The most that a config file or kubeconfig may hold.
pub const SETTINGS_LIMIT: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file is larger than the limit of {} MiB", limit >> 20)]
    TooLarge { limit: u64 },
    #[error(
        "line {line} is not valid {encoding} text; save the file as UTF-8, or as UTF-16 with a byte order mark"
    )]
    Encoding { line: usize, encoding: &'static str },
}

/// The file's text, with no byte order mark and with `\n` ending its lines.
pub fn read(path: &Path, limit: u64) -> Result<String, Error> {
    read_bytes(path, limit).and_then(decode).map_err(|fault| Error { path: path.into(), fault })
}

fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, Fault> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > limit {
        return Err(Fault::TooLarge { limit });
    }
    let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or(0));
    // A pipe has no size to check beforehand.
    if file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(Fault::TooLarge { limit });
    }
    Ok(bytes)
}

/// A byte order mark names the encoding. Without one it is UTF-8.
pub fn decode(bytes: Vec<u8>) -> Result<String, Fault> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 without its mark can pass for UTF-8 that is full of NULs.
    let bad =
        if malformed { text.find(['\0', char::REPLACEMENT_CHARACTER]) } else { text.find('\0') };
    if let Some(at) = bad {
        let encoding = if encoding == encoding_rs::UTF_8 { "UTF-8" } else { "UTF-16" };
        return Err(Fault::Encoding { line: text[..at].split('\n').count(), encoding });
    }
    let mut text = match text {
        Cow::Owned(text) => text,
        // A file may have a gigabyte, so it is not copied.
        Cow::Borrowed(_) => String::from_utf8(bytes).expect("only valid UTF-8 is borrowed"),
    };
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // Files that were joined with `cat` have a mark at the start of each part.
    if text.contains("\n\u{feff}") {
        text = text.replace("\n\u{feff}", "\n");
    }
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "name: café 🦀\nport: 80\n";

    fn utf16(text: &str) -> [Vec<u8>; 2] {
        [u16::to_le_bytes, u16::to_be_bytes]
            .map(|unit| text.encode_utf16().flat_map(unit).collect())
    }

    #[test]
    fn every_way_of_saving_reads_alike() {
        for ending in ["\n", "\r\n", "\r"] {
            let text = CLEAN.replace('\n', ending);
            let marked = format!("\u{feff}{text}");
            for bytes in utf16(&marked).into_iter().chain([marked.into(), text.into()]) {
                assert_eq!(decode(bytes).unwrap(), CLEAN);
            }
        }
    }

    #[test]
    fn utf16_without_a_mark_is_refused_with_the_remedy() {
        for bytes in [utf16(CLEAN), utf16("port: 80\n")].concat() {
            let message = decode(bytes).unwrap_err().to_string();
            assert!(message.starts_with("line 1 ") && message.ends_with("byte order mark"));
        }
    }

    #[test]
    fn a_bad_byte_is_reported_with_its_line() {
        let error = decode(b"a: 1\nb: caf\xe9\n".to_vec()).unwrap_err();
        assert!(matches!(error, Fault::Encoding { line: 2, encoding: "UTF-8" }));
        let error = decode(b"\xff\xfea\0\n\0b".to_vec()).unwrap_err();
        assert!(matches!(error, Fault::Encoding { line: 2, encoding: "UTF-16" }));
    }

    #[test]
    fn a_file_past_the_limit_is_refused_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(2 << 20).unwrap();
        let message = read(file.path(), 1 << 20).unwrap_err().to_string();
        let path = file.path().display();
        assert_eq!(message, format!("{path}: the file is larger than the limit of 1 MiB"));
    }
}
