//! Each broken Service must be diagnosed from the words alone.

use weir_abi::{Backend, LocalAddress};

use super::*;
use crate::cli::output::{Format, Screen};
use crate::config::Settings;
use crate::inspect::Level;
use crate::inspect::verify::tests::programmed;
use crate::model::Event;
use crate::model::tests::{endpoints, event, full_service, key, model, service, slice};

const WEB: &str = "clusterIP: 10.96.0.1, ports: [{name: http, port: 80, nodePort: 30080}]";
const LOCAL: &str = "externalTrafficPolicy: Local, healthCheckNodePort: 32000";
const VIP: &str = "{ip: 192.0.2.1}";

struct Case {
    model: Model,
    site: Site,
}

fn balanced(meta: &str, extra: &str, ingress: &str) -> Event {
    full_service("web", meta, &format!("type: LoadBalancer, {WEB}, {extra}"), ingress)
}

fn pods(words: &str) -> Event {
    slice("web-1", "web", "{name: http, port: 8080}", &endpoints(words))
}

fn case_with(flags: &str, events: impl IntoIterator<Item = Event>) -> Case {
    let flags = flags.split_whitespace().chain(["--hostname-override=here"]);
    let settings = Settings::from_flags(flags).unwrap();
    let model = model(crate::run::policy(&settings), events);
    Case { site: Site::described(&settings, &model), model }
}

fn case(events: impl IntoIterator<Item = Event>) -> Case {
    case_with("--cluster-cidr=10.0.0.0/16", events)
}

impl Case {
    /// `question` is a Service or an address, perhaps followed by ` from IP`.
    fn ask(&self, question: &str) -> Explanation {
        let (subject, from) = question.split_once(" from ").unwrap_or((question, ""));
        let explainer = Explainer { model: &self.model, site: &self.site, from: from.parse().ok() };
        match Destination::parse(subject) {
            Some(destination) => explainer.address(destination),
            None => explainer.service(&self.model.service(&key(subject)).unwrap()),
        }
    }

    #[track_caller]
    fn finds(&self, question: &str, reason: &str, words: &[&str]) -> Explanation {
        let answer = self.ask(question);
        let says = |one: &Finding| words.iter().all(|word| one.message.contains(word));
        assert!(answer.findings.iter().any(|one| one.reason == reason && says(one)), "{answer:#?}");
        answer
    }

    fn problems(&self, question: &str) -> Vec<&'static str> {
        let findings = self.ask(question).findings.into_iter();
        findings.filter(|one| one.level == Level::Error).map(|one| one.reason).collect()
    }

    /// For each kind of client: the backends' last numbers and `m` if masqueraded, or the outcome.
    fn routes(&self, question: &str) -> String {
        let word = |route: &Route| {
            let numbers =
                route.backends.iter().map(|it| it.ip().to_string().replace("10.0.0.", ""));
            match route.outcome {
                Outcome::Forwarded => {
                    numbers.chain(route.masqueraded.then(|| "m".into())).collect()
                }
                other => format!("{other:?}"),
            }
        };
        let paths = self.ask(question).paths;
        paths.iter().flat_map(|path| &path.routes).map(word).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn routes_follow_the_policies_and_the_detector() {
    let cidr = "--cluster-cidr=10.0.0.0/16";
    for (flags, extra, question, expected) in [
        (cidr, "", "10.96.0.1:80", "12 12m 12m"),
        ("", "", "10.96.0.1:80", "12 12 12"),
        ("--masquerade-all", "", "10.96.0.1:80/tcp", "12m 12m 12m"),
        (cidr, "internalTrafficPolicy: Local", "10.96.0.1", "1 1m 1m"),
        (cidr, "", "192.0.2.1:80", "12m 12m 12m"),
        (cidr, LOCAL, "192.0.2.1:80", "12 12m 1"),
        ("", LOCAL, "192.168.0.1:30080", "1 12m 1"),
        (cidr, LOCAL, "192.0.2.1:80 from 10.0.9.9", "12"),
        (cidr, LOCAL, "192.0.2.1:80 from 192.168.0.1", "12m"),
        (cidr, LOCAL, "192.0.2.1:80 from 198.51.100.1", "1"),
    ] {
        let case = case_with(flags, [balanced("", extra, VIP), pods("1:here 2:there")]);
        assert_eq!(case.routes(question), expected, "{flags} {extra} {question}");
        assert_eq!(case.problems(question), [""; 0]);
    }
}

#[test]
fn the_balancers_mode_is_named() {
    let proxy = case([balanced("", "", "{ip: 192.0.2.1, ipMode: Proxy}"), pods("1")]);
    let answer = proxy.finds("192.0.2.1:80", "ProxyMode", &["192.0.2.1", "goes to the balancer"]);
    assert!(answer.paths.is_empty());
    let vip = case([balanced("", "", VIP), pods("1")]);
    vip.finds("web", "VipMode", &["192.0.2.1", "skip any TLS or PROXY protocol"]);
    for unconcerned in ["10.96.0.1:80", "web from 198.51.100.1"] {
        assert_eq!(vip.ask(unconcerned).findings, []);
    }
}

#[test]
fn a_balancer_without_an_address_is_named() {
    let describe = "`kubectl describe -n default service web`";
    let classed = case([balanced("", "loadBalancerClass: example.com/lb", "")]);
    classed.finds("web", "BalancerPending", &["loadBalancerClass example.com/lb", describe]);
    case([balanced("", "", "")]).finds("web", "BalancerPending", &["no loadBalancerClass"]);
    case([balanced("", "", "{hostname: lb.example}")]).finds(
        "web",
        "HostnameOnly",
        &["lb.example"],
    );
}

#[test]
fn an_edited_request_is_compared_with_the_status() {
    for source in [
        "spec.loadBalancerIP",
        "metallb.io/loadBalancerIPs",
        "metallb.universe.tf/loadBalancerIPs",
        "kube-vip.io/loadbalancerIPs",
    ] {
        let asking = |address: &str| match source.strip_prefix("spec.") {
            Some(field) => balanced("", &format!("{field}: {address}"), VIP),
            None => balanced(&format!("annotations: {{{source}: '0.0.0.0, {address}'}}"), "", VIP),
        };
        let words = [source, "asks for 192.0.2.9", "still has 192.0.2.1"];
        for question in ["web", "192.0.2.9:80"] {
            case([asking("192.0.2.9")]).finds(question, "RequestedAddressDiffers", &words);
        }
        assert_eq!(case([asking("192.0.2.1"), pods("1")]).problems("web"), [""; 0]);
    }
}

#[test]
fn local_with_no_backend_here_names_the_nodes_that_have_one() {
    let elsewhere = || pods("1:n2 2:n3 3:n4:unready 4:here:unready");
    let external = case([balanced("", LOCAL, VIP), elsewhere()]);
    external.finds(
        "web",
        "NoLocalEndpoint",
        &["externalTrafficPolicy", "nodes n2 and n3 have", "32000"],
    );
    assert_eq!(external.routes("192.0.2.1:80"), "12 12m Dropped");
    assert_eq!(external.problems("10.96.0.1:80"), [""; 0]);
    external.finds("192.168.0.1:32000", "HealthCheckPort", &["503"]);

    case_with("", [balanced("", LOCAL, VIP), elsewhere()]).finds("web", "PodsNotDetected", &[]);
    let internal = case([balanced("", "internalTrafficPolicy: Local", VIP), pods("1")]);
    internal.finds("web", "NoLocalEndpoint", &["internalTrafficPolicy", "no nodeName"]);
}

#[test]
fn a_conflict_names_its_winner() {
    let spec = "clusterIP: 10.96.0.2, ports: [{port: 80}]";
    let older = full_service("old", "creationTimestamp: 2020-01-01T00:00:00Z", spec, VIP);
    let case = case([balanced("", "", VIP), older]);
    case.finds(
        "web",
        "AddressConflict",
        &["192.0.2.1:80/TCP", "default/old claims it too and is older"],
    );
    let answer = case.finds("192.0.2.1:80", "AddressConflict", &["Traffic goes to default/old"]);
    assert_eq!(answer.paths.iter().map(|path| &path.service).collect::<Vec<_>>(), ["default/old"]);
}

#[test]
fn source_ranges_are_checked_against_the_client() {
    let case = case([balanced("", "loadBalancerSourceRanges: [198.51.100.0/24]", VIP), pods("1")]);
    case.finds("web from 203.0.113.5", "OutsideSourceRanges", &["203.0.113.5", "198.51.100.0/24"]);
    assert_eq!(case.routes("web from 203.0.113.5"), "1m 1m Dropped");
    assert_eq!(case.routes("web from 198.51.100.5"), "1m 1m 1m");
}

#[test]
fn hints_are_named_whether_they_count_or_not() {
    for (words, reason, expected) in [
        (
            "1:zone=a 2:zone=b",
            "NarrowedByHints",
            "1 of 2 ready endpoints: those meant for this node's zone, a",
        ),
        ("1:node=here 2:node=n2", "NarrowedByHints", "meant for this node."),
        ("1:zone=a 2", "HintsIgnored", "some ready endpoints have none"),
        ("1:zone=b", "HintsIgnored", "none for this node or its zone, a"),
    ] {
        case([service("web", WEB), pods(words)]).finds("web", reason, &[expected]);
    }
}

#[test]
fn affinity_names_the_backend_that_a_client_is_held_to() {
    let mut case = case([balanced("", "sessionAffinity: ClientIP", VIP), pods("1 2")]);
    case.finds("web", "SessionAffinity", &["10800 s"]);
    let port = case.model.wanted(&key("web")).unwrap().ports.remove(0);
    let gone = Backend { port: 1, ..port.cluster[1] };
    for (backend, idle, expected) in
        [(port.cluster[1], u32::MAX, "12"), (gone, 0, "12"), (port.cluster[1], 0, "2")]
    {
        case.site.live =
            Some(Live { affinity: [(port.id, (backend, idle))].into(), ..Live::default() });
        assert_eq!(case.routes("10.96.0.1:80 from 10.0.9.9"), expected);
    }
    case.finds("web from 10.0.9.9", "SessionAffinity", &["holds 10.0.9.9 to 10.0.0.2:8080"]);
}

#[test]
fn missing_endpoints_are_traced_to_their_cause() {
    let misnamed = slice("web-1", "web", "{name: web, port: 8080}", &endpoints("1"));
    let other_family = slice("web-1", "web", "{name: http, port: 1}", "{addresses: ['fd01::1']}");
    for (slice, reason, expected) in [
        (None, "NoEndpoints", "kubernetes.io/service-name=web"),
        (Some(pods("")), "NoEndpoints", "selector matches no running pod"),
        (Some(other_family), "NoEndpoints", "an IPv4 address"),
        (
            Some(pods("1:unready 2:stopped")),
            "NoReadyEndpoints",
            "1 is not ready and 10.0.0.2 is terminating",
        ),
        (Some(misnamed), "PortMismatch", r#"is "http" (TCP), and its slices offer "web" (TCP)"#),
    ] {
        let case = case(slice.into_iter().chain([service("web", WEB)]));
        case.finds("web", reason, &[expected]);
        assert_eq!(case.routes("10.96.0.1:80"), "Refused Refused Refused");
    }
    case([service("web", WEB), pods("1:draining")]).finds("web", "OnlyTerminating", &[]);
}

fn service_cidr(cidr: &str) -> Event {
    event(&format!("kind: ServiceCIDR\nmetadata: {{name: main}}\nspec: {{cidrs: [{cidr}]}}"))
}

#[test]
fn ranges_that_overlap_the_nodes_networks_are_named() {
    let nested = case_with("--cluster-cidr=192.168.0.0/16", [service("web", WEB)]);
    nested.finds("web", "RangeOverlap", &["pod range 192.168.0.0/16", "address 192.168.0.1"]);
    for (cidr, expected) in
        [(Some("10.96.0.0/12"), "Service range 10.96.0.0/12"), (None, "ClusterIP 10.96.0.1")]
    {
        let mut case =
            case(cidr.map(service_cidr).into_iter().chain([service("web", WEB), pods("1")]));
        assert_eq!(case.problems("web"), [""; 0]);
        case.site.networks.push(("10.96.0.0/24".parse().unwrap(), Some("eth0".into())));
        case.finds("web", "RangeOverlap", &[expected, "network 10.96.0.0/24 on eth0"]);
    }
}

#[test]
fn skipped_services_say_why() {
    let label = "labels: {service.kubernetes.io/service-proxy-name: mesh}";
    for (meta, spec, reason, word) in [
        ("", "clusterIP: None", "Headless", "headless"),
        ("", "type: ExternalName, externalName: db.example", "ExternalName", "db.example"),
        (label, WEB, "OtherProxy", "\"mesh\""),
        ("", "ports: [{port: 80}]", "NoClusterIP", "spec.clusterIP"),
    ] {
        let answer = case([full_service("web", meta, spec, "")]).finds("web", reason, &[word]);
        assert!(answer.paths.is_empty());
    }
}

#[test]
fn an_address_that_is_no_frontend_gets_its_nearest_cause() {
    let events = [service("web", WEB), pods("1"), service_cidr("10.96.0.0/16")];
    let case = case_with("--proxy-mode=nftables", events);
    for (question, reason, expected) in [
        ("10.96.0.1:81", "NoSuchPort", "only with 80/TCP; the others are refused"),
        ("10.96.0.1:80/udp", "NoSuchPort", "only with 80/TCP"),
        ("10.96.0.2:80", "NoSuchFrontend", "in the Service range 10.96.0.0/16"),
        ("127.0.0.1:30080", "NotANodePortAddress", "loopback"),
        ("192.168.0.2:30080", "NotANodePortAddress", "not an address of this node"),
        ("10.0.0.1:8080", "EndpointAddress", "one of its endpoints"),
        ("[2001:db8::1]:80", "NoSuchFrontend", "No Service has [2001:db8::1]:80"),
        ("web from fd00::1", "MissingFamily", "no IPv6 ClusterIP"),
    ] {
        assert!(case.finds(question, reason, &[expected]).paths.is_empty());
    }
}

#[test]
fn the_nodes_own_state_is_taken_into_account() {
    let mut case = case([service("web", WEB), pods("1")]);
    case.site.live = Some(Live { contents: programmed(&case.model), ..Live::default() });
    assert_eq!(case.problems("web"), [""; 0]);
    case.model.apply(pods("2"));
    case.finds("web", "NotProgrammed", &["frontend 10.96.0.1:80/TCP"]);

    let held = LocalAddress { owned: 1, ..LocalAddress::default() };
    case.site.addresses.insert("10.96.0.1".parse().unwrap(), held);
    assert_eq!(case.routes("10.96.0.1:80"), "Untouched Untouched Untouched");
}

#[test]
fn the_text_and_the_json_keep_their_form() {
    let extra = format!("{LOCAL}, loadBalancerSourceRanges: [198.51.100.0/24]");
    let case = case([balanced("", &extra, VIP), pods("1:n2 2:n3")]);
    let shown = |format, question| {
        Screen::capture(format, |screen| screen.show(&case.ask(question))).unwrap()
    };
    insta::assert_snapshot!("text", shown(Format::Text, "web"));
    insta::assert_snapshot!("json", shown(Format::Json, "192.0.2.1:80 from 198.51.100.7"));
}
