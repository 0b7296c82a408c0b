use weir::dataplane::{Dataplane, Options, Sizes};

const VERIFIER_LIMIT: u32 = 1_000_000;

#[test]
fn smoke_every_program_loads_within_half_of_the_verifiers_limit() {
    for log in [false, true] {
        let options = Options { sizes: Sizes::SMALL, log, ..Options::default() };
        let dataplane = Dataplane::unpinned(&options).unwrap();
        let programs = dataplane.programs();
        assert_eq!(programs.names().count(), 16);
        let verified = |name| (name, programs.get(name).unwrap().verified_instructions);
        let counts: Vec<_> = programs.names().map(verified).collect();
        println!("{counts:?}");
        assert!(
            counts.iter().all(|(_, count)| (1..VERIFIER_LIMIT / 2).contains(count)),
            "{counts:?}"
        );
    }
}
