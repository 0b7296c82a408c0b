//! Notices edits to the manifests, and waits until they are whole.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::Path;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::{Listing, Manifests};
use crate::k8s::Status;
use crate::model::{Resource, Update};

/// Catches what inotify cannot see: a link's target in another folder, or a network file system.
const POLL: Duration = Duration::from_secs(1);
/// Covers the moment in which an editor has moved the old file away and not yet made the new one.
const SETTLE: Duration = Duration::from_millis(20);
/// How long a writer that has not closed its file is waited for after its last write.
const SLOWEST_WRITER: Duration = Duration::from_secs(30);

pub(in crate::k8s) async fn follow(
    mut manifests: Manifests,
    mut writers: Writers,
    events: mpsc::Sender<Vec<Update>>,
    status: Status,
) {
    let mut reported = Vec::new();
    loop {
        writers.wait().await;
        let errors = match manifests.list() {
            Ok(listing) if manifests.is_current(&listing) => {
                manifests.errors().map(Into::into).collect()
            }
            Ok(listing) => {
                sleep(SETTLE).await;
                let settled = manifests.list().is_ok_and(|again| again == listing);
                if !settled || writers.are_busy_with(&listing) {
                    continue;
                }
                let reading = tokio::task::spawn_blocking(move || {
                    let changes = manifests.update(&listing);
                    (manifests, changes)
                });
                let changes;
                (manifests, changes) = match reading.await {
                    Ok(done) => done,
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_) => return,
                };
                if !changes.is_empty() && events.send(changes).await.is_err() {
                    return;
                }
                manifests.errors().map(Into::into).collect()
            }
            Err(error) => vec![format!("{error:#}")],
        };
        report(&errors, &reported, &status);
        reported = errors;
    }
}

fn report(errors: &[String], reported: &[String], status: &Status) {
    for error in errors.iter().filter(|error| !reported.contains(error)) {
        tracing::error!("{error}; its last good state stays");
    }
    if !errors.is_empty() {
        status.fail(Resource::Services, errors.join("; "));
    } else if status.succeed(Resource::Services) {
        tracing::info!("the manifests can be read again");
    }
}

/// Who is writing in the manifests' folder. `kubectl get ... > FILE` leaves the file empty for a
/// while, and that must not read as the deletion of every Service.
pub(in crate::k8s) struct Writers {
    /// `None` if the user's inotify instances are used up; polling remains.
    inotify: Option<AsyncFd<Descriptor>>,
    /// The files that were written to and not yet closed.
    open: HashMap<OsString, Instant>,
    /// Something happened since [`Self::wait`] last returned.
    pending: bool,
}

struct Descriptor(Inotify);

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Writers {
    pub fn new(path: &Path) -> Self {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let folder = if path.is_dir() { path } else { parent.unwrap_or(Path::new(".")) };
        let watch = || {
            let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            let writes = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE;
            let names =
                AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
            inotify.add_watch(folder, writes | names)?;
            // SAFETY: `Descriptor` owns its descriptor, which stays open until it is dropped.
            unsafe { AsyncFd::register(Descriptor(inotify)) }.map_err(std::io::Error::from)
        };
        let inotify = watch().inspect_err(|error| {
            tracing::debug!("cannot watch {}, so it is polled: {error}", folder.display());
        });
        Self { inotify: inotify.ok(), open: HashMap::new(), pending: true }
    }

    /// Returns when something may have changed.
    async fn wait(&mut self) {
        match &self.inotify {
            _ if self.pending => {}
            Some(inotify) => {
                if let Ok(Ok(mut ready)) = timeout(POLL, inotify.readable()).await {
                    ready.clear_ready();
                }
            }
            None => sleep(POLL).await,
        }
        // Also bounds the work when a busy neighbour, such as a log, shares the folder.
        sleep(SETTLE).await;
        self.catch_up();
        self.pending = false;
    }

    fn are_busy_with(&mut self, listing: &Listing) -> bool {
        self.catch_up();
        listing.keys().filter_map(|path| path.file_name()).any(|name| self.open.contains_key(name))
    }

    fn catch_up(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        while let Ok(events) = inotify.get_ref().0.read_events() {
            self.pending = true;
            for event in events {
                let Some(name) = event.name else { continue };
                if event.mask.contains(AddWatchFlags::IN_MODIFY) {
                    self.open.insert(name, Instant::now());
                } else {
                    self.open.remove(&name);
                }
            }
        }
        self.open.retain(|_, written| written.elapsed() < SLOWEST_WRITER);
    }
}
