//! Causes that lie with a Service's load balancer.

use super::Finding;
use super::prose::enumerate;
use crate::model::{Balancer, IpMode, Service, ServiceType};

pub(super) const VIP_MODE: &str = "VipMode";

pub(super) fn findings(service: &Service) -> Vec<Finding> {
    let none = Balancer::default();
    let balancer = service.balancer.as_deref().unwrap_or(&none);
    let describe =
        format!("kubectl describe -n {} service {}", service.key.namespace(), service.key.name());
    if balancer.ingress.is_empty() {
        let is_pending = service.kind == ServiceType::LoadBalancer;
        return Vec::from_iter(is_pending.then(|| pending(balancer, &describe)));
    }
    let with_mode = |mode| {
        let entries = balancer.ingress.iter().filter(move |entry| entry.mode == mode);
        Some(entries.filter_map(|entry| entry.ip).collect::<Vec<_>>()).filter(|ips| !ips.is_empty())
    };
    let mut findings = Vec::new();
    findings.extend(with_mode(IpMode::Proxy).map(|ips| {
        let message = format!(
            "The balancer is in Proxy mode at {}, so weir leaves it alone: traffic to it, \
             from pods too, goes to the balancer, which sends it back to a NodePort.",
            enumerate(ips)
        );
        Finding::note("ProxyMode", message)
    }));
    findings.extend(with_mode(IpMode::Vip).map(|ips| {
        let message = format!(
            "The balancer is in VIP mode at {}, so pods and nodes that call it go straight \
             to a backend, and skip any TLS or PROXY protocol that the balancer adds. If they need \
             it, have the balancer's controller set ipMode: Proxy.",
            enumerate(ips)
        );
        Finding::note(VIP_MODE, message)
    }));
    let named_only = balancer.ingress.iter().filter(|entry| entry.ip.is_none());
    findings.extend(named_only.filter_map(|entry| entry.hostname.as_ref()).map(|hostname| {
        let message = format!(
            "The balancer has only the hostname {hostname}, which weir never resolves: traffic to \
             it goes to the balancer, which sends it back to a NodePort."
        );
        Finding::note("HostnameOnly", message)
    }));
    findings.extend(unmet_requests(balancer, &describe));
    findings
}

fn pending(balancer: &Balancer, describe: &str) -> Finding {
    let controller = match &balancer.class {
        Some(class) => format!("the controller for its loadBalancerClass {class}"),
        None => "the cluster's default controller, as it has no loadBalancerClass".into(),
    };
    let requested = match &balancer.requested[..] {
        [] => String::new(),
        all => format!(" It asks for {}.", enumerate(all.iter().map(|one| one.address))),
    };
    let message = format!(
        "Its balancer is pending: the status has no address.{requested} weir assigns none; that is \
         up to {controller}. See the controller's Events with `{describe}`; if there are none, no \
         such controller runs."
    );
    Finding::problem("BalancerPending", message)
}

fn unmet_requests(balancer: &Balancer, describe: &str) -> Vec<Finding> {
    let given: Vec<_> = balancer.ingress.iter().filter_map(|entry| entry.ip).collect();
    let unmet = balancer.requested.iter().filter(|request| !given.contains(&request.address));
    unmet
        .filter(|_| !given.is_empty())
        .map(|request| {
            let message = format!(
                "{} asks for {}, but the status still has {}, and only the status is served. The \
                 balancer's controller has not followed; see its Events with `{describe}`.",
                request.source,
                request.address,
                enumerate(&given)
            );
            Finding::problem("RequestedAddressDiffers", message)
        })
        .collect()
}
