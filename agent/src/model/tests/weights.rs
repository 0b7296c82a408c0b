use super::*;

/// The percentages of the Cluster set, for slices that each have a weight and pods by their names.
fn shares(groups: &str, slices: &[(&str, &[&str])]) -> Vec<String> {
    let (mut model, mut hosts) = (model(Policy::new(NODE), []), 1..);
    let annotation = |key, value: &str| {
        if value.is_empty() { String::new() } else { format!("{key}: '{value}'") }
    };
    let meta = format!("name: web, annotations: {{{}}}", annotation("weir/weights", groups));
    update(
        &mut model,
        &format!(
            "{{kind: Service, metadata: {{{meta}}}, spec: {{clusterIP: 10.96.0.1, ports: [{{port: 80}}]}}}}"
        ),
    );
    for (index, (weight, pods)) in slices.iter().enumerate() {
        let endpoint =
            |(pod, host)| format!("{{addresses: [10.0.0.{host}], targetRef: {{name: '{pod}'}}}}");
        let endpoints: Vec<_> = pods.iter().zip(&mut hosts).map(endpoint).collect();
        let yaml = format!(
            "{{kind: EndpointSlice, addressType: IPv4, ports: [{{port: 80}}], endpoints: [{}], metadata: \
             {{name: s{index}, labels: {{kubernetes.io/service-name: web}}, annotations: {{{}}}}}}}",
            endpoints.join(", "),
            annotation("weir/weight", weight)
        );
        assert!(update(&mut model, &yaml) && !update(&mut model, &yaml));
    }
    let view = model.service(&key("web")).unwrap();
    let port = view.port(0).unwrap();
    let weights = view.weights(&port, &port.cluster).unwrap_or(vec![1; port.cluster.len()]);
    assert!(weights.iter().all(|weight| (1..1 << 24).contains(weight)));
    let total = f64::from(weights.iter().sum::<u32>());
    let share = |(backend, weight): (&weir_abi::Backend, u32)| {
        format!("{}={:.0}", backend.address.octets[15], 100.0 * f64::from(weight) / total)
    };
    port.cluster.iter().zip(weights).map(share).collect()
}

#[test]
fn a_slice_weighs_each_of_its_endpoints_and_zero_counts_only_beside_more() {
    assert_eq!(shares("", &[("", &["a", "b"]), (" 50 ", &["c"])]), ["1=40", "2=40", "3=20"]);
    assert_eq!(shares("", &[("0", &["a"]), ("65535", &["b"])]), ["2=100"]);
    assert_eq!(shares("", &[("0", &["a"]), ("0", &["b"])]), ["1=50", "2=50"]);
    assert_eq!(shares("", &[("65536", &["a"]), ("", &["b"])]), ["1=50", "2=50"]);
}

#[test]
fn groups_share_out_a_hundred() {
    let canary = "web-canary-*=10, web-*=90";
    assert_eq!(
        shares(canary, &[("", &["web-1", "web-canary-1", "web-2"])]),
        ["1=45", "2=10", "3=45"]
    );
    assert_eq!(shares(canary, &[("", &["web-canary-1", "web-canary-2"])]), ["1=50", "2=50"]);
    assert_eq!(shares(canary, &[("", &["", "other", "web-1"])]), ["3=100"]);
    assert_eq!(shares("a=20, b=40", &[("", &["", "a", "other"])]), ["1=33", "2=33", "3=33"]);
    assert_eq!(shares("a*=20", &[("300", &["a1"]), ("", &["a2", "b"])]), ["1=15", "2=5", "3=80"]);
    assert_eq!(shares("a=100, b=100", &[("65535", &["a"]), ("1", &["b"])]), ["1=50", "2=50"]);
}
