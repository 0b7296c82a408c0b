//! Kubeconfigs, credentials, what is asked for, and Events.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use super::mock::{Mock, QUICK, follow};
use super::reading::damage;
use super::service;
use crate::config::ApiSettings;
use crate::k8s::{Client, Observer, Recorder, Severity};
use crate::model::tests::key;
use crate::model::{Policy, Service};

fn kubeconfig(server: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: default\n\
         clusters:\n- name: default\n  cluster:\n    server: {server}\n\
         contexts:\n- name: default\n  context: {{cluster: default, user: default}}\n\
         users:\n- name: default\n  user: {{{user}}}\n"
    )
}

fn client_for(folder: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<Client> {
    let path = folder.join("kubeconfig");
    fs::write(&path, content).unwrap();
    Client::new(&ApiSettings { kubeconfig: Some(path), ..ApiSettings::default() }, None)
}

#[test]
fn kubeconfigs_read_as_people_save_them() {
    let folder = tempfile::tempdir().unwrap();
    let clean = kubeconfig("http://192.0.2.1:6443", "token: secret");
    let json = serde_saphyr::from_str::<Value>(&clean).unwrap();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for content in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("# cluster\n---\n{clean}---\n").into(),
        format!("{json:#}").replace("  ", "\t").into(),
        clean.replace("current-context: default", "current-context: ''").into(),
        clean.replace("token: secret", "token: secret, tokenFile: '', client-key: ''").into(),
    ] {
        assert_eq!(client_for(folder.path(), content).unwrap().host(), "192.0.2.1:6443");
    }
}

#[test]
fn a_bad_kubeconfig_names_its_fault_and_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let clean = kubeconfig("http://192.0.2.1:6443", "token: secret");
    for (content, expected) in [
        (String::new(), "it has no context"),
        (clean.replace("secret}", "secret"), "line 13"),
        (
            clean.replace("current-context: default", "current-context: prod"),
            "\"prod\" is not among",
        ),
        (clean.replace("user: default}", "user: admin}"), "the user \"admin\""),
        (clean.replace("{cluster: default", "{cluster: prod"), "the cluster \"prod\""),
        (clean.replace("http:", "ftp:"), "is not a server address"),
        (clean.replace("token: secret", "tokenFile: missing"), "missing: No such file"),
        (
            clean.replace("    server", "    proxy-url: ftp://u:secret@p\n    server"),
            "proxy-url: it is not",
        ),
    ] {
        let error = format!("{:#}", client_for(folder.path(), content).err().unwrap());
        assert!(error.contains(expected) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn a_damaged_kubeconfig_is_read_or_refused_in_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let clean = kubeconfig("http://192.0.2.1:6443", "token: secret");
    let mut refused = 0;
    for seed in 0..500 {
        let content = damage(&mut Rng::with_seed(seed), clean.clone().into());
        if let Err(error) = client_for(folder.path(), content) {
            let error = format!("{error:#}");
            assert!(!error.contains(char::is_control), "seed {seed}: {error:?}");
            refused += 1;
        }
    }
    assert!((1..500).contains(&refused), "{refused} were refused");
}

#[tokio::test]
async fn rotated_credentials_are_taken_up() {
    let (mut mock, folder) = (Mock::start().await, tempfile::tempdir().unwrap());
    let (server, token) = (format!("http://{}/prefix", mock.address), folder.path().join("token"));
    fs::write(&token, "first\n").unwrap();
    let client = client_for(folder.path(), kubeconfig(&server, "tokenFile: token")).unwrap();
    let _follower = follow(&client, Policy::new("n1"), QUICK);

    let list = mock.expect("Bearer first\r\n").await;
    assert!(list.head.starts_with("GET /prefix/api/v1/services?"));
    fs::write(&token, "second\n").unwrap();
    list.list(1, &[]).await;

    let watch = mock.expect("Bearer second\r\n").await;
    fs::remove_file(&token).unwrap();
    watch.refuse(401, "").await;

    let watch = mock.expect("Bearer second\r\n").await;
    fs::write(folder.path().join("kubeconfig"), kubeconfig(&server, "token: third")).unwrap();
    watch.refuse(401, "").await;
    mock.expect("Bearer third\r\n").await;
}

#[tokio::test]
async fn a_list_may_be_compressed() {
    let mut mock = Mock::start().await;
    let mut follower = mock.follow(Policy::new("n1"), QUICK);
    let list = json!({"metadata": {"resourceVersion": "3"}, "items": [service("a", 1)]});
    let mut body = GzEncoder::new(Vec::new(), Compression::fast());
    serde_json::to_writer(&mut body, &list).unwrap();
    let mut request = mock.expect("accept-encoding: gzip\r\n").await;
    request.write("HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\nconnection: close\r\n\r\n").await;
    request.write(body.finish().unwrap()).await;
    drop(request);
    mock.expect_watch_from(3).await;
    follower.until_it_has(&["a"]).await;
}

#[derive(Default)]
struct Requests(Mutex<Vec<String>>);

impl Observer for Requests {
    fn request(&self, method: &str, host: &str, code: Option<u16>, _: Duration) {
        self.0.lock().unwrap().push(format!("{method} {host} {code:?}"));
    }
}

#[tokio::test]
async fn requests_have_their_selectors_and_are_observed() {
    for (protobuf, accept) in [(true, "application/vnd.kubernetes.protobuf, "), (false, "")] {
        let (mut mock, seen) = (Mock::start().await, Arc::new(Requests::default()));
        let settings = ApiSettings { protobuf, ..mock.settings() };
        let client = Client::new(&settings, Some(seen.clone())).unwrap();
        let _follower = follow(&client, Policy::new("n1"), QUICK);
        let selectors = "services?labelSelector=%21service.kubernetes.io%2Fservice-proxy-name";
        drop(mock.expect(selectors).await);
        mock.expect(&format!("accept: {accept}application/json\r\n")).await.refuse(500, "").await;
        mock.expect("user-agent: weir/").await;
        for code in [None, Some(500)] {
            assert!(seen.0.lock().unwrap().contains(&format!("GET {} {code:?}", mock.address)));
        }
    }
}

#[tokio::test]
async fn requests_past_the_burst_wait_for_their_turn() {
    let mock = Mock::start().await;
    let started = Instant::now();
    let client =
        Client::new(&ApiSettings { qps: 20.0, burst: 2, ..mock.settings() }, None).unwrap();
    for _ in 0..6 {
        client.get("/api/v1/nodes", super::DEADLINE).await.unwrap();
    }
    // A lower bound, which no slow machine can break.
    assert!(started.elapsed() >= Duration::from_millis(200));
}

async fn posted(mock: &mut Mock, answer: u16) -> Value {
    let request = mock.expect("POST /api/v1/namespaces/default/events ").await;
    let event = serde_json::from_slice(&request.body).unwrap();
    request.refuse(answer, "").await;
    event
}

#[tokio::test]
async fn an_event_on_the_node_is_retried_until_it_is_stored() {
    let mut mock = Mock::start().await;
    let recorder = Recorder::new(&Client::new(&mock.settings(), None).unwrap(), "n1");
    recorder.on_node(Severity::Normal, "Starting", "");
    recorder.on_node(Severity::Warning, "Full", "a\nb");
    let first = posted(&mut mock, 503).await;
    assert_eq!(posted(&mut mock, 409).await, first);
    assert_eq!([&first["type"], &first["reason"]], ["Normal", "Starting"]);
    assert_eq!([&first["involvedObject"]["kind"], &first["involvedObject"]["uid"]], ["Node", "n1"]);
    assert_eq!(posted(&mut mock, 201).await["message"], r"a\nb");
}

#[tokio::test]
async fn all_nodes_give_one_problem_one_name_and_each_posts_it_once() {
    let mut mock = Mock::start().await;
    let client = Client::new(&mock.settings(), None).unwrap();
    let service = Service { uid: "u".into(), ..Service::new(key("web")) };
    // Names change on the hour.
    if jiff::Timestamp::now().as_second() % 3600 >= 3590 {
        tokio::time::sleep(Duration::from_secs(11)).await;
    }
    let recorders = ["n1", "n2"].map(|node| Recorder::new(&client, node));
    for recorder in recorders.iter().cycle().take(100) {
        recorder.on_service(&service, "AddressConflict", "lost");
    }
    let (first, second) = (posted(&mut mock, 201).await, posted(&mut mock, 409).await);
    assert_eq!(first["metadata"], second["metadata"]);
    assert_ne!(first["reportingInstance"], second["reportingInstance"]);
    recorders[0].on_service(&service, "AddressConflict", "lost another");
    assert_eq!(posted(&mut mock, 201).await["message"], "lost another");
}
