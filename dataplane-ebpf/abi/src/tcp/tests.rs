use super::{flags::*, *};

/// Both close to where the numbers wrap.
const STARTS: [u32; 2] = [u32::MAX - 150, u32::MAX / 2 - 150];
const CLIENT: usize = 0;
const BACKEND: usize = 1;

/// A connection's entries, and the number that each end sends next.
#[derive(Clone, Copy)]
struct Connection {
    entries: [Flow; 2],
    next: [u32; 2],
}

impl Connection {
    fn opening() -> Self {
        let reply = Flow { reply: 1, handshake: STARTS[CLIENT], ..Flow::default() };
        Self { entries: [Flow::default(), reply], next: [STARTS[CLIENT] + 1, STARTS[BACKEND]] }
    }

    fn open() -> Self {
        let mut connection = Self::opening();
        assert_eq!(connection.send(BACKEND, SYN | ACK, 0), state::REPLIED);
        assert_eq!(connection.send(CLIENT, ACK, 0), state::ESTABLISHED);
        for end in [CLIENT, BACKEND, CLIENT, BACKEND] {
            connection.send(end, ACK, 100);
        }
        connection.send(CLIENT, ACK, 0);
        connection
    }

    fn segment(&self, from: usize, flags: u8, length: u32) -> Segment {
        let (sequence, acknowledgement) = (self.next[from], self.next[1 - from]);
        Segment { sequence, end: sequence.wrapping_add(length), acknowledgement, flags }
    }

    fn send(&mut self, from: usize, flags: u8, length: u32) -> u8 {
        let segment = self.segment(from, flags, length);
        self.next[from] = segment.end.wrapping_add((flags & (SYN | FIN) != 0).into());
        self.inject(from, &segment)
    }

    fn stray(&mut self, from: usize, flags: u8, offset: u32) -> u8 {
        let sequence = self.next[from].wrapping_add(offset);
        self.inject(from, &Segment { sequence, end: sequence, ..self.segment(from, flags, 0) })
    }

    fn inject(&mut self, from: usize, segment: &Segment) -> u8 {
        let event = self.observe(from, segment);
        self.apply(event)
    }

    fn observe(&mut self, from: usize, segment: &Segment) -> Event {
        let [own, peer] = self.entries.get_disjoint_mut([from, 1 - from]).unwrap();
        observe(own, peer, own.state, segment)
    }

    fn apply(&mut self, event: Event) -> u8 {
        let [request, reply] = &mut self.entries;
        request.state = next_state(request.state, event, request, reply);
        reply.state = request.state;
        request.state
    }
}

#[test]
fn only_an_rst_with_the_next_number_ends_a_connection() {
    for end in [CLIENT, BACKEND] {
        let mut connection = Connection::open();
        for offset in [1, 1000, 1 << 20, 1 << 31, u32::MAX] {
            assert_eq!(connection.stray(end, ACK, offset), state::ESTABLISHED);
            assert_eq!(connection.stray(end, RST, offset), state::ESTABLISHED, "{offset}");
        }
        assert_eq!({ connection }.send(end, RST, 0), state::RESET);
        connection.send(end, ACK, 3000);
        assert_eq!(connection.send(end, RST | ACK, 0), state::RESET, "after data in flight");
    }
}

#[test]
fn a_fin_outside_the_window_closes_nothing() {
    for end in [CLIENT, BACKEND] {
        let mut connection = Connection::open();
        for offset in [1 << 17, 1 << 31, u32::MAX - 1] {
            assert_eq!(connection.stray(end, FIN | ACK, offset), state::ESTABLISHED, "{offset}");
        }
        assert_eq!(connection.send(end, FIN | ACK, 10), state::HALF_CLOSED);
        assert_eq!(connection.send(1 - end, FIN | ACK, 0), state::CLOSED);
        assert!(!is_over(&connection.entries[BACKEND], 0));
        connection.send(end, ACK, 0);
        assert!(is_over(&connection.entries[BACKEND], 0));
    }
}

#[test]
fn the_numbers_follow_a_transfer_of_many_gibibytes() {
    let mut connection = Connection::open();
    for _ in 0..100_000 {
        connection.send(BACKEND, ACK, 65_000);
        connection.send(CLIENT, ACK, 0);
    }
    assert_eq!(connection.stray(BACKEND, RST, 1), state::ESTABLISHED);
    assert_eq!(connection.send(BACKEND, RST, 0), state::RESET);
}

#[test]
fn two_cpus_reach_one_state_in_either_order() {
    for (flags, expected) in [(RST, state::RESET), (FIN | ACK, state::CLOSED)] {
        for order in [[0, 1], [1, 0]] {
            let mut connection = Connection::open();
            let segments =
                [connection.segment(CLIENT, FIN | ACK, 0), connection.segment(BACKEND, flags, 0)];
            let events = [CLIENT, BACKEND].map(|end| connection.observe(end, &segments[end]));
            assert_eq!(order.map(|end| connection.apply(events[end]))[1], expected);
        }
    }
}

#[test]
fn traffic_revives_only_a_connection_that_was_open() {
    let mut connection = Connection::open();
    connection.send(CLIENT, RST, 0);
    assert_eq!(connection.stray(BACKEND, ACK, 1 << 30), state::RESET);
    assert_eq!(connection.send(BACKEND, ACK, 10), state::ESTABLISHED);

    let mut forged = Connection::opening();
    forged.send(BACKEND, SYN | ACK, 0);
    assert_eq!(forged.send(CLIENT, RST, 0), state::RESET);
    assert_eq!(forged.send(CLIENT, ACK, 10), state::RESET);
}

#[test]
fn a_connection_that_was_reset_for_the_next_is_not_revived() {
    let mut connection = Connection::open();
    connection.stray(CLIENT, SYN, 1 << 30);
    connection.send(BACKEND, ACK, 0);
    assert_eq!(connection.send(CLIENT, RST, 0), state::RESET);
    assert_eq!(connection.observe(BACKEND, &connection.segment(BACKEND, ACK, 0)), Event::Leftover);
}

#[test]
fn a_refusal_must_acknowledge_the_syn() {
    let mut connection = Connection::opening();
    let refusal = connection.segment(BACKEND, RST | ACK, 0);
    let stray = Segment { acknowledgement: 1 << 25, ..refusal };
    assert_eq!(connection.inject(BACKEND, &stray), state::OPENING);
    assert_eq!(connection.inject(BACKEND, &refusal), state::RESET);
}

#[test]
fn a_syn_supersedes_an_open_connection_only_if_the_backend_ignored_the_last() {
    let supersedes = |it: &Connection| is_superseded(&it.entries[0], &it.entries[1], 7, 100);
    let mut connection = Connection::open();
    assert!(!supersedes(&connection));
    connection.stray(CLIENT, SYN, 1 << 30);
    assert!(supersedes(&connection));
    connection.send(BACKEND, ACK, 0);
    assert!(!supersedes(&connection));
}

#[test]
fn a_new_handshake_on_a_forgotten_connection_is_followed() {
    let mut connection = Connection::open();
    connection.send(CLIENT, FIN | ACK, 0);
    connection.next = [1 << 28, 1 << 29];
    connection.send(CLIENT, SYN, 0);
    assert_eq!(connection.send(BACKEND, SYN | ACK, 0), state::ESTABLISHED);
    connection.send(CLIENT, ACK, 0);
    assert_eq!(connection.send(BACKEND, RST, 0), state::RESET);
}

#[test]
fn the_backend_waits_unless_its_fin_acknowledged_the_clients() {
    let waits = |first: usize, crossing: bool| {
        let mut connection = Connection::open();
        let early = connection.segment(1 - first, FIN | ACK, 0);
        connection.send(first, FIN | ACK, 0);
        let late = connection.segment(1 - first, FIN | ACK, 0);
        connection.inject(1 - first, if crossing { &early } else { &late });
        [0, TIME_WAIT + 1].map(|now| may_be_in_time_wait(&connection.entries[BACKEND], now))
    };
    assert_eq!(waits(BACKEND, false), [true, false]);
    assert_eq!(waits(CLIENT, true), [true, false]);
    assert_eq!(waits(CLIENT, false), [false, false]);
}

#[test]
fn time_wait_goes_by_timestamps_where_both_have_them() {
    for (last_timestamp, timestamp, sequence, accepted) in [
        (500, 501, 0, true),
        (500, 499, 2000, false),
        (500, 500, 2000, true),
        (500, 0, 2000, true),
        (0, 501, 1000, false),
        (u32::MAX, 1, 0, true),
    ] {
        let (request, mut reply) = (Flow { reserved: 1000, ..Flow::default() }, Flow::default());
        note_time_wait(&request, &mut reply, last_timestamp);
        assert_eq!(time_wait_accepts(&reply, sequence, timestamp), accepted, "{timestamp}");
    }
}
