//! Where the proxies read their objects: a folder of manifests, or a real API server.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use crate::ApiServer;

pub struct Cluster {
    manifests: PathBuf,
    api: Option<ApiServer>,
    /// What each group last put into the API server.
    groups: Mutex<HashMap<String, Vec<Value>>>,
}

impl Cluster {
    pub(crate) fn new(manifests: PathBuf, api: Option<ApiServer>) -> Self {
        fs::create_dir(&manifests).expect("the lab's folder is writable");
        Self { manifests, api, groups: Mutex::default() }
    }

    /// The folder that weir reads in a lab without an API server.
    pub fn manifests(&self) -> &Path {
        &self.manifests
    }

    #[track_caller]
    pub fn api(&self) -> &ApiServer {
        self.api.as_ref().expect("this lab was built without `.api_server()`")
    }

    /// Makes `objects` all that the named group holds. Among manifests, it is the file `GROUP.json`.
    pub fn set(&self, group: &str, objects: &[Value]) {
        let Some(api) = &self.api else { return self.write(group, objects) };
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        let before = groups.insert(group.to_owned(), objects.to_vec()).unwrap_or_default();
        drop(groups);
        for object in objects.iter().filter(|object| !before.contains(object)) {
            api.put(object).unwrap_or_else(|error| panic!("cannot write {object}: {error}"));
        }
        let is_kept =
            |old: &Value| objects.iter().any(|new| ApiServer::path(new) == ApiServer::path(old));
        for object in before.iter().rev().filter(|old| !is_kept(old)) {
            api.delete(object).unwrap_or_else(|error| panic!("cannot delete {object}: {error}"));
        }
    }

    fn write(&self, group: &str, objects: &[Value]) {
        let name = format!("{group}.json");
        let written = if objects.is_empty() {
            fs::remove_file(self.manifests.join(name))
        } else {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
            let draft = self.manifests.with_file_name(&name);
            fs::write(&draft, list.to_string())
                .and_then(|()| fs::rename(draft, self.manifests.join(name)))
        };
        written.unwrap_or_else(|error| panic!("cannot change the manifest {group}: {error}"));
    }
}
