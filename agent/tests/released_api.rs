//! Every public item of release 0.1.0, by its path. The test is that this compiles.
//!
//! Enums are matched and structs are destructured in full, as a user's program may do. So a new
//! variant or field fails here, as it would there.

#![allow(dead_code, deprecated, unused_imports, reason = "the items are only named")]

/// After a name come its generic arguments, `[variants]`, `{fields}` and `(associated items)`.
/// The fields end in `..` only if the struct was released with private ones.
macro_rules! released {
    ($($($module:ident)::+ { $($items:tt)* })*) => {$(
        const _: () = {
            use $($module)::+ as module;
            released!(@items $($items)*);
        };
    )*};
    (@items $(
        $name:ident $(@ $type:ty =>)? $([$($variant:tt)*])? $({$($field:tt)*})? $(($($item:ident)*))?,
    )*) => {$(
        const _: () = {
            use module::$name;
            $(released!(@variants $name $($variant)*);)?
            $(released!(@fields $name [] $($field)*);)?
            released!(@associated [$($type,)? $name,] $($($item)*)?);
        };
    )*};
    (@variants $name:ident $($variant:ident $(($($part:tt)*))? $({$($field:ident)*})?)*) => {
        fn variants(it: &$name) {
            match it {
                $($name::$variant $(($($part)*))? $({$($field: _),*})? => {})*
            }
        }
    };
    (@fields $name:ident [$($field:tt)*] $(.. $($none:ident)?)?) => {
        fn fields(it: &$name) {
            let $name { $($field: _,)* $(.. $($none)?)? } = it;
        }
    };
    (@fields $name:ident [$($field:tt)*] $next:tt $($rest:tt)*) => {
        released!(@fields $name [$($field)* $next] $($rest)*);
    };
    (@associated $types:tt) => {};
    (@associated [$type:ty, $($plain:ty,)?] $($item:ident)*) => {
        fn associated() {
            $(let _ = <$type>::$item;)*
        }
    };
}

released! {
    weir::cli {
        Cli, main,
    }
    weir::cli::output {
        Cell, Render, age, bytes, exit_code, list, plural, print_findings, print_verbatim, remark,
        Format [Text Wide Json Yaml],
        OutputFlags {output} (screen),
        Screen (stdout is_wide is_text is_closed blank flush),
        Table @ Table<1> => (new wide_columns at_least row print),
        Tone [Plain Strong Faint Good Warning Bad],
        WatchFlags {watch interval} (wait),
    }
    weir::cli::target {
        protocol,
        NamespaceFlags {namespace ..} (selector),
    }
    weir::config {
        parse_bool,
        ApiSettings {kubeconfig master qps burst protobuf},
        Conntrack {max_per_core min tcp_be_liberal tcp_established tcp_close_wait udp udp_stream},
        DetectLocal [ClusterCidr(_) NodeCidr BridgeInterface(_) InterfaceNamePrefix(_)],
        DeviceSettings {xdp exclude uplinks pod_links},
        FileWatch (new changed),
        Flags {config ..} (load config_file),
        Forward [Direct Stack],
        HttpSettings {healthz metrics readiness hard_fail configz},
        Limits {flows pending_flows frontends backends affinity},
        Loaded {settings ignored warnings ..} (to_yaml),
        LogSettings {json verbosity} (debug),
        Mode [Iptables Ipvs Nftables] (name),
        NodeFlags {pins config ..} (metrics_address),
        NodePortAddresses {primary networks} (networks admits),
        PinFlags {pin_dir},
        ProbeAddress [Tcp(_) Unix(_)],
        Settings {node_name node_address manifests api mode detect_local masquerade_all
            node_port_addresses localhost_node_ports node_hints sync_period conntrack pin_dir
            cgroup_root devices forward socket_lb snat_ports limits service_metrics http log
            oom_score_adj},
        SocketLb [Host All],
    }
    weir::config::duration {
        format, parse,
    }
    weir::dataplane {
        Entries, Entry, cleanup, find_cgroup_root, flag_for, layout_path, missing_capabilities, now,
            pinned_hooks, sweep_once,
        Access [ReadOnly ReadWrite],
        Attacher (uses_filters ensure ensure_sockets retain targets),
        Conversion {map from_format convert},
        Dataplane (open unpinned take_over is_in_charge restore_pins attacher maps runtime hints
            programs service_maps),
        FlowTable [Confirmed Pending],
        HintTable (map is_set stamp),
        Hook [Ingress {ethernet} Egress {ethernet} Xdp] (program),
        Layout {version formats conversions},
        Lock (pins),
        Map @ Map<u32, u32> => (new raw capacity get put put_new put_all delete delete_all take
            entries count only),
        Maps {frontends backends members ranges services ports config runtime devices addresses
            flows pending hints affinity sockets counters traffic trace_filter trace} (open counter
            counters traffic_of),
        Mechanism [Link Clsact],
        Options {sizes log layout force_clsact},
        Outcome {changed outer_programs},
        PerCpuArray @ PerCpuArray<u32> => (new capacity get reset),
        PinDir (prepare check path try_lock lock),
        PinnedHook {target program program_id mechanism attached},
        Program {id verified_instructions ..},
        Programs (names get),
        RawMap (from_fd id shape key_length value_length lookup take update insert_new delete
            next_key lookup_batch update_batch delete_batch),
        Removed {hooks maps left},
        RuntimeWords (map generation epoch heartbeat trace_until draining synced node_ineligible
            trace_lost ports_released holding bump_generation),
        ServiceTables (new),
        Shape {map_type key_size value_size max_entries flags} (differs_only_in_size),
        Sizes {flows pending_flows frontends backends affinity service_metrics} (SMALL
            for_this_machine for_memory entries),
        Survey (open is_own at_tc blocked_devices at_connect),
        SweepStats {flows pending expired closed_sockets passes last_pass},
        Sweeper (start stats close_stale_sockets),
        Target [Cgroup Device(_)],
    }
    weir::explain {
        Live,
        Client [Pod Node Outside],
        Destination {ip port protocol} (parse),
        Explainer {model site from} (address service),
        Explanation {subject node from checked_maps findings paths},
        Finding {level reason service message},
        Outcome [Forwarded Refused Dropped Untouched],
        Path {service kind frontend port_name steps routes},
        Route {client outcome backends masqueraded},
        Site (described observed node_port_addresses),
    }
    weir::host {
        classify, default_snat_ports, ephemeral_ports, netns_cookie,
        Changes {snapshot paths filters},
        Class {role reason xdp pod_traffic},
        DevicePolicy {xdp exclude uplinks pod_links pod_traffic},
        DeviceStatus {index name role xdp problems},
        Follower (open snapshot catch_up),
        Hooks (start update synced status watch),
        HostAddress {network global secondary preferred} (ip is_single),
        Link {index name kind hardware up carrier mtu link_address master parent peer_netns
            xdp_program} (is_ethernet),
        PodTraffic [None Bridge(_) NamePrefix(_)],
        Role [Uplink PodLink Unhooked] (name number),
        Route {prefix_length destination table metric tos local} (is_host),
        Settings {cgroup_root devices node_port_networks node_ips config},
        Snapshot (read links link master_of addresses local_routes routes default_device set_link
            remove_link set_address remove_address add_route remove_route displace_route),
        StaleSockets (close),
        Status {devices repairs node_port_addresses failure},
        XdpFeatures (redirects sends),
        XdpProbe (open features is_target),
    }
    weir::host::netlink {
        after, read,
        Attributes {0} (all bytes text address nested within),
        Message {kind flags ..},
        Request (bytes text copy),
        Socket (open subscribe execute execute_all),
    }
    weir::host::netlink::flag {
        CREATE, DUMP, EXCLUSIVE, REPLACE,
    }
    weir::http {
        get,
        BindFailure {service namespace name port error},
        Servers (start open_ports release_ports set_check_addresses set_families set_ready
            set_node_eligible queued synced set_service remove_service take_bind_failures),
    }
    weir::inspect {
        full_name,
        Finding {level check message remedy} (is_error),
        Level [Error Warning Unknown Note Ok],
        Names (read get learn all select),
        Place (holds),
        Selector {namespace name} (is_all matches),
        Tuple {source destination},
    }
    weir::inspect::flows {
        Filter {services address client backend protocol state with_foreign opened_from
            opened_before} (is_selection),
        Flow {service protocol client frontend source backend state path confirmed foreign
            age_seconds idle_seconds ..},
        Flows {maps names} (matching delete),
        State [Opening Replied Established HalfClosed Closed Reset] (name),
    }
    weir::inspect::preflight {
        check,
        Device {name index kind role reason native_xdp xdp_selected} (is_uplink is_pod_link),
        Preflight {ready findings devices},
    }
    weir::inspect::report {
        Part {file arguments},
        Report @ Report<Vec<u8>> => (new add_part add_metrics add_network finish),
    }
    weir::inspect::services {
        read,
        Backend {address port local} (at),
        ByFamily {ipv4 ipv6},
        Frontend {kind address port protocol traffic_policy affinity_seconds source_ranges backends
            local_backends has_endpoints missing_backends},
        HealthCheck {port local_endpoints},
        Policy [Cluster Local],
        Service {namespace name health_check traffic frontends},
        ServiceList {items},
        Traffic {flows packets bytes},
    }
    weir::inspect::status {
        read,
        Agent {running heartbeat_age_seconds reports},
        Count {counter name total recent},
        Device {name index role known attachment attached missing} (is_pod_link is_unhooked),
        Gauges {stale_seconds unprogrammed_services lost_claims unbound_ports refusing_devices},
        Hooks {sockets devices},
        MapUse {name entries capacity flag evicts} (percent),
        Settings {forward socket_lb masquerade_all snat_ports},
        Sockets {attached expected},
        Status {healthy findings agent layout_version sync_age_seconds draining node_eligible
            tracing settings hooks maps forwarded dropped flow_events},
    }
    weir::inspect::trace {
        Decision {time hook device service protocol packet translated outcome dropped new_flow reply
            length},
        Event [Packet(_) Lost {count} Gap],
        Filter {service address port protocol drops_only every_packet},
        Switch (off),
        Tracer (start switch next_batch),
    }
    weir::k8s {
        Observer, snapshot, snapshot_of_manifests,
        Client (new host),
        Error [Transport(_) Silent(_) Refused {code message retry_after} Malformed(_)],
        Recorder (new on_node on_service),
        Rollout (new progress),
        Severity [Normal Warning],
        Source (watch manifests next status),
        Status (staleness staleness_of errors),
    }
    weir::metrics {
        CONTENT_TYPE,
        KernelSample {counters services},
        Metrics {service_changes endpoint_changes service_changes_pending endpoint_changes_pending
            services unprogrammed_services lost_claims unbound_ports refusing_devices
            imported_flows ..} (sync_finished programmed api_request new write_failed repaired
            set_map_use swept set_stale_since render),
        ServiceTraffic {namespace name traffic},
    }
    weir::model {
        ServiceKey, describe_frontend, family_name,
        Balancer {ingress source_ranges class requested},
        Basis [Ready NodeHints ZoneHints Terminating Empty],
        Candidate {endpoint backend in_cluster_set in_local_set} (is_local),
        Conditions {ready serving terminating} (READY is_draining),
        Endpoint {address conditions node hints},
        Event [Service(_) Slice(_) Node(_) ServiceCidr(_, _) Deleted(_, _) ListStarted(_)
            ListFinished(_)] (resource),
        FrontendKind [ClusterIp NodePort LoadBalancer ExternalIp] (number is_allocated),
        Hints {zones nodes},
        Ingress {ip hostname mode},
        Invalid {field value fault},
        IpMode [Vip Proxy],
        LostClaim {key kind winner precedence},
        Mode [Iptables Nftables],
        Model (new apply take_dirty has_dirty is_listed is_complete policy node node_ips
            service_cidrs keys service wanted),
        Node {name zone addresses pod_cidrs leaving} (pod_cidr),
        NodeIps {primary secondary} (new get or_loopback),
        ObjectName (new namespace name as_str),
        Policy {node_name mode bind_address families node_hints},
        Precedence [ClusterIp NodePort Older TieBreak],
        Problem [Invalid(_) InvalidInSlice(_, _) LostClaim(_)] (reason),
        Protocol [Tcp Udp Sctp] (ALL number from_number name),
        RequestedAddress {address source},
        Resource [Services Slices Node ServiceCidrs] (ALL plural),
        Service {key uid created kind skip cluster_ips ports external_ips balancer external_local
            internal_local affinity health_check_node_port invalid} (new cluster_ip
            is_external_local health_check_port ingress source_ranges vips),
        ServicePort {name protocol port node_port},
        ServiceType [ClusterIp NodePort LoadBalancer ExternalName],
        ServiceView {service slices ..} (wanted is_served id record markers port_count size port ports
            candidates problems lost_claims),
        Skip [Headless ExternalName(_) OtherProxy(_) NoClusterIp],
        Slice {key service family ports endpoints triggered invalid},
        SlicePort {name protocol port},
        WantedFrontend {key kind local_policy source_ranges},
        WantedPort {id port family cluster cluster_basis local local_basis members has_endpoints
            affinity frontends},
        WantedService {key id record markers ports problems},
    }
    weir::plan {
        ServiceMaps, Table,
        BackendSet {id backends ..},
        Cursor {0},
        Dropping (ports),
        MapUse {map entries capacity},
        Obstacle [Full {map} Failed {map cause}] (map),
        Planner @ Planner<weir::dataplane::ServiceTables> => (adopt changed prune set_service_ranges
            due oldest_waiting step record obstructed take_traffic_slots served dropping map_use),
        RangeList {id keys} (with_id),
        Report {applied health_checks obstacles recovered failed_writes repairs udp_backends_left},
        Target {id record frontends sets lists members} (of),
        WriteError [Full {map} Failed {map source}],
    }
    weir::plan::table {
        Backends, Frontends, Members, Ports, Ranges, Services,
    }
    weir::run {
        policy, run,
        NodeFacts {addresses pod_networks} (of remembered host_settings check_addresses),
    }
    weir::suggest {
        nearest,
    }
    weir::switch {
        RETIRED, cancel_drain, import_flows, mount_bpffs,
        Drain {pin_dir metrics_address timeout force} (run),
        Migration {pin_dir metrics_address dry_run timeout force} (run),
        StaleFlows (start look),
        Tuning {path value} (for_conntrack apply),
    }
    weir::text {
        SETTINGS_LIMIT, decode, read,
        Error {path fault},
        Fault [Io(_) TooLarge {limit} Encoding {line encoding}],
    }
    weir::units {
        age, bytes, list, plural,
    }
    weir::verify {
        differences, differences_of,
        Contents (read),
        Difference {service entry state detail},
        State [Missing Unexpected Different],
    }
}

/// A generic method can be named only in a call.
mod generic {
    use std::iter::empty;

    use weir::cli::output::{Format, OutputFlags, Render, Screen, Tone, WatchFlags};
    use weir::host::netlink::{Attributes, Message, Request, Socket};
    use weir::inspect::{Level, Selector};
    use weir::metrics::{KernelSample, Metrics};
    use weir::model::{Invalid, Model, Policy};
    use weir::plan::{ServiceMaps, Table};

    fn output<T: Render>(
        screen: &mut Screen,
        flags: OutputFlags,
        watch: WatchFlags,
        it: fn() -> T,
    ) {
        let _ = (Screen::capture(Format::Text, |_| Ok(())), screen.show(&it()), screen.record(&0));
        screen.line("");
        screen.spans([Tone::of(Tone::Plain, "")]);
        let _ = (flags.print(&it()), watch.print(flags, || Ok(it())), T::KIND, T::render);
    }

    fn netlink(socket: &mut Socket, message: Message<'_>, attributes: Attributes<'_>) {
        let request = Request::new(0, 0, &0_u8).value(0, &0_u8).nested(0, |it| it);
        let _ = (socket.exchange(request, |_| ()), socket.notifications(|_| ()));
        let _ = (message.split::<u8>(), attributes.get::<u8>(0));
    }

    fn inspect(selector: &Selector) {
        let _ = (Level::Warning.of("", "").remedy(""), selector.one(empty()));
        let _ = selector.not_found(empty());
    }

    fn metrics(metrics: &Metrics) {
        metrics.set_no_local_endpoints(0, false, 0);
        metrics.set_hooks("", 0);
        metrics.read_kernel_with(|| Ok(KernelSample::default()));
    }

    fn cluster<O: weir::k8s::Observer>(model: &mut Model) {
        let _ = (Policy::new(""), Invalid::new("", 0, ""), O::request);
        let _ = weir::config::Settings::from_flags([]);
        model.set_node_port_addresses([]);
    }

    fn maps<M: ServiceMaps, T: Table>(maps: &M, map: &weir::dataplane::Map<T::Key, T::Value>) {
        let _ = (T::NAME, M::put::<T>, M::delete::<T>, M::get::<T>, M::capacity::<T>);
        let _ = (M::bump_generation, M::reset_traffic, maps.read_all::<T>(|_, _| ()));
        let _ = maps.read_page::<T>(weir::plan::Cursor(0), |_, _| ());
        let _ = map.read_page(None, |_, _| ());
    }
}
