//! Which codes are tried again, as docs/guarantees.md has it.

use protobuf::Message;

use crate::harness::*;

const PASSING: [Code; 7] = [
    Code::UNAVAILABLE,
    Code::DEADLINE_EXCEEDED,
    Code::ABORTED,
    Code::CANCELLED,
    Code::INTERNAL,
    Code::UNKNOWN,
    Code::DATA_LOSS,
];
const LASTING: [Code; 5] =
    [Code::INVALID_ARGUMENT, Code::ALREADY_EXISTS, Code::PERMISSION_DENIED, Code::OUT_OF_RANGE, Code::UNAUTHENTICATED];

/// The exit status of `line` when its call is refused once, and how often that call was made.
fn refused_once<Q: Message, R: Message>(
    (rig, berth, san): (&Rig, &Agent, &Plugin),
    rpc: rpc::Rpc<Q, R>,
    code: Code,
    line: &str,
) -> (Option<i32>, usize) {
    let before = rig.array.count(rpc);
    san.fail(rpc, 1, code, "no");
    (berth.spawn(line).finish().code, rig.array.count(rpc) - before)
}

const REPEATED: (Option<i32>, usize) = (Some(0), 2);
const GIVEN_UP: (Option<i32>, usize) = (Some(1), 1);

#[test]
fn a_stage_is_repeated_only_if_that_can_help_and_an_unstage_always() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let world = (rig, &berth, &san);
        berth.create("db");
        let passing = PASSING.into_iter().chain([Code::NOT_FOUND]).map(|code| (code, REPEATED));
        let lasting = LASTING.into_iter().chain([Code::RESOURCE_EXHAUSTED, Code::FAILED_PRECONDITION]);
        for (code, fate) in passing.chain(lasting.map(|code| (code, GIVEN_UP))) {
            assert_eq!(refused_once(world, rpc::STAGE, code, "mount db --for app"), fate, "{code}");
            until(|| fate == REPEATED || berth.is_down("db"));
            berth.mount("db --for app");
            assert_eq!(refused_once(world, rpc::UNSTAGE, code, "unmount --for app"), REPEATED, "{code}");
        }
    });
}

#[test]
fn some_refusals_pass_for_one_call_and_last_for_another() {
    isolated(|rig| {
        let (berth, san) = rig.usual();
        let (world, full, early) = ((rig, &berth, &san), Code::RESOURCE_EXHAUSTED, Code::FAILED_PRECONDITION);
        assert_eq!(refused_once(world, rpc::CREATE, full, "volume create db --plugin san"), REPEATED);
        assert_eq!(refused_once(world, rpc::CREATE, early, "volume create other --plugin san"), GIVEN_UP);
        assert_eq!(refused_once(world, rpc::EXPAND, early, "volume expand db --size 1GiB"), REPEATED);
        for code in [full, early] {
            assert_eq!(refused_once(world, rpc::ATTACH, code, "mount db --for app"), REPEATED, "{code}");
            berth.ok("unmount --for app");
        }
        assert_eq!(refused_once(world, rpc::CREATE_SNAPSHOT, Code::NOT_FOUND, "snapshot create db one"), GIVEN_UP);
    });
}
