//! A file or folder of manifests in place of an API server.

mod document;
mod follow;
pub(super) mod parse;

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub(super) use follow::{Writers, follow};

use crate::model::{Event, Node, ObjectName, Resource, Skip, Update};

type Identity = (Resource, ObjectName);

/// Changes whenever a file does, or a link leads to another.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        let changed = (file.ctime(), file.ctime_nsec());
        Self { inode: (file.dev(), file.ino()), size: file.size(), changed }
    }
}

/// A link that leads nowhere has no stamp, and fails when it is read.
type Listing = BTreeMap<PathBuf, Option<Stamp>>;

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    /// As of the last time that it could be read.
    objects: HashSet<Identity>,
    error: Option<String>,
}

/// Knows which file holds which object, so that an edit costs only the reading of its own file.
pub(super) struct Manifests {
    path: PathBuf,
    node_name: String,
    /// Of two definitions of an object, that in the later file counts, as with `kubectl apply`.
    files: BTreeMap<PathBuf, File>,
}

impl Manifests {
    pub fn load(path: &Path, node_name: &str) -> Result<(Self, Vec<Update>)> {
        let mut manifests =
            Self { path: path.into(), node_name: node_name.into(), files: BTreeMap::new() };
        let mut events = manifests.update(&manifests.list()?);
        if let Some(error) = manifests.errors().next() {
            bail!("{error}");
        }
        if !events.iter().any(|update| update.event.resource() == Resource::Node) {
            events.push(manifests.plain_node());
        }
        events.extend(Resource::ALL.map(|resource| Event::ListFinished(resource).into()));
        Ok((manifests, events))
    }

    fn errors(&self) -> impl Iterator<Item = &str> {
        self.files.values().filter_map(|file| file.error.as_deref())
    }

    fn list(&self) -> Result<Listing> {
        let context = || format!("cannot read the manifests at {}", self.path.display());
        let root = fs::metadata(&self.path).with_context(context)?;
        if !root.is_dir() {
            // A pipe can be read only once, so it never counts as changed.
            return Ok([(self.path.clone(), root.is_file().then(|| root.into()))].into());
        }
        let mut listing = Listing::new();
        for entry in fs::read_dir(&self.path).with_context(context)? {
            let path = entry.with_context(context)?.path();
            let file = is_manifest(&path).then(|| fs::metadata(&path).ok());
            if let Some(file) = file.filter(|file| file.as_ref().is_none_or(Metadata::is_file)) {
                listing.insert(path, file.map(Stamp::from));
            }
        }
        Ok(listing)
    }

    fn is_current(&self, listing: &Listing) -> bool {
        let known = self.files.iter().map(|(path, file)| (path, &file.stamp));
        known.eq(listing)
    }

    /// The events that lead from the last listing to this one.
    fn update(&mut self, listing: &Listing) -> Vec<Update> {
        let gone = self.files.extract_if(.., |path, _| !listing.contains_key(path));
        let mut lost: HashSet<_> = gone.flat_map(|(_, file)| file.objects).collect();
        let mut read = BTreeMap::new();
        for (path, stamp) in listing {
            if self.files.get(path).is_none_or(|file| file.stamp != *stamp) {
                read.insert(path, self.read(path, *stamp, &mut lost));
            }
        }
        // An object that one file has lost may have been hiding another file's definition.
        for (path, stamp) in listing {
            if !read.contains_key(path) && !self.files[path].objects.is_disjoint(&lost) {
                read.insert(path, self.read(path, *stamp, &mut lost));
            }
        }

        let mut events = Vec::new();
        let mut later = HashSet::new();
        for (path, file) in self.files.iter().rev() {
            let mut own = read.remove(path).unwrap_or_default();
            own.retain(|event| identity(event).is_some_and(|one| !later.contains(&one)));
            events.append(&mut own);
            lost.retain(|one| !file.objects.contains(one));
            if read.is_empty() && lost.is_empty() {
                break;
            }
            later.extend(&file.objects);
        }
        events.extend(lost.into_iter().map(|(resource, name)| match resource {
            Resource::Node => self.plain_node(),
            _ => Event::Deleted(resource, name).into(),
        }));
        events
    }

    /// A file that cannot be read keeps its objects.
    fn read(
        &mut self,
        path: &Path,
        stamp: Option<Stamp>,
        lost: &mut HashSet<Identity>,
    ) -> Vec<Update> {
        let file = self.files.entry(path.into()).or_default();
        file.stamp = stamp;
        let mut events = match parse::read(path) {
            Ok(events) => events,
            Err(error) => {
                file.error = Some(format!("{error:#}"));
                return Vec::new();
            }
        };
        events.retain(|it| !matches!(&it.event, Event::Node(node) if node.name != self.node_name));
        for update in &events {
            warn_if_unused(path, &update.event);
        }
        let objects: HashSet<_> = events.iter().filter_map(identity).collect();
        lost.extend(file.objects.difference(&objects).cloned());
        *file = File { stamp, objects, error: None };
        events
    }

    /// Stands in when the manifests have no Node of this name.
    fn plain_node(&self) -> Update {
        Event::Node(Box::new(Node { name: self.node_name.clone(), ..Node::default() })).into()
    }
}

/// Hidden names are editors' and a ConfigMap volume's own.
fn is_manifest(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end))
}

fn identity(Update { event, .. }: &Update) -> Option<Identity> {
    let name = match event {
        Event::Service(service) => service.key.clone(),
        Event::Slice(slice) => slice.key.clone(),
        Event::Node(node) => ObjectName::new("", &node.name),
        Event::ServiceCidr(name, _) | Event::Deleted(_, name) => name.clone(),
        Event::ListStarted(_) | Event::ListFinished(_) => return None,
    };
    Some((event.resource(), name))
}

/// What a cluster would have supplied, and a file must spell out.
fn warn_if_unused(path: &Path, event: &Event) {
    if let Event::Service(service) = event
        && service.skip == Some(Skip::NoClusterIp)
    {
        let (path, key) = (path.display(), &service.key);
        tracing::warn!("{path}: Service {key} is not served, since it has no valid spec.clusterIP");
    }
}
