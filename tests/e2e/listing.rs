//! What a plugin itself lists, however badly it pages.

use crate::harness::*;

const LIST: &str = "volume ls --external --plugin san";

fn seven_volumes(rig: &Rig) -> Vec<String> {
    (0..7).map(|number| rig.array.add(&format!("v{number}")).id).collect()
}

#[test]
fn pages_that_overlap_are_empty_or_go_stale_still_give_each_entry_once() {
    isolated(|rig| {
        let ((berth, san), ids) = (rig.usual(), seven_volumes(rig));
        san.tamper(rpc::LIST_VOLUMES, 1, |page| page.next_token = "from-1".into());
        assert_eq!(berth.column(LIST, "external_id"), ids);
        san.tamper(rpc::LIST_VOLUMES, 1, |page| (page.entries, page.next_token) = (Vec::new(), "from-0".into()));
        assert_eq!(berth.column(LIST, "external_id"), ids);
        san.tamper(rpc::LIST_VOLUMES, 1, |page| page.next_token = "stale".into());
        assert_eq!(berth.column(LIST, "external_id"), ids);
        // Some plugins obey a limit and give no token for the rest.
        assert!(rig.array.seen(rpc::LIST_VOLUMES).iter().all(|call| call.max_entries == 0));
    });
}

#[test]
fn a_list_that_cannot_be_had_whole_is_an_error_and_prints_no_part() {
    isolated(|rig| {
        let ((berth, san), _) = (rig.usual(), seven_volumes(rig));
        let assert_refused = |part| {
            let ended = berth.spawn(&format!("{LIST} --json")).expect(1);
            assert_has(&ended.stderr, part);
            assert_eq!(ended.stdout, "");
            san.heal();
        };
        san.tamper(rpc::LIST_VOLUMES, ALWAYS, |page| page.next_token = "from-3".into());
        assert_refused("twice");
        let array = rig.array.clone();
        san.tamper(rpc::LIST_VOLUMES, ALWAYS, move |page| {
            page.next_token = format!("from-{}", array.lock().next_serial())
        });
        assert_refused("nothing new");
        san.tamper(rpc::LIST_VOLUMES, ALWAYS, |page| page.next_token = "stale".into());
        assert_refused("ABORTED");
        san.answer(rpc::LIST_VOLUMES, 1, |_, proceed| proceed());
        san.fail(rpc::LIST_VOLUMES, 1, Code::INTERNAL, "the database is locked");
        assert_refused("the database is locked");
    });
}

#[test]
fn a_script_can_take_one_page_at_a_time() {
    isolated(|rig| {
        let ((berth, _san), ids) = (rig.usual(), seven_volumes(rig));
        let (mut token, mut pages) = (Some(String::new()), Vec::new());
        while let Some(given) = token {
            let ended = berth.spawn(&format!("{LIST} --page-size 2 --page-token '{given}' --json")).expect(0);
            let page: Vec<Value> = serde_json::from_str(&ended.stdout).unwrap();
            pages.push(Vec::from_iter(page.iter().map(|entry| entry["external_id"].as_str().unwrap().to_owned())));
            token = ended.stderr.split_once("next page token: ").map(|(_, token)| token.trim_end().into());
        }
        assert_eq!(pages, Vec::from_iter(ids.chunks(2)));
    });
}

#[test]
fn entries_keep_their_fields_and_absence_deletes_nothing() {
    isolated(|rig| {
        let controller = [ControllerCan::LIST_VOLUMES_PUBLISHED_NODES, ControllerCan::VOLUME_CONDITION];
        let (berth, san) = rig.start(Offer::default().and(&controller, &[]));
        berth.create("db --size 1GiB");
        san.tamper(rpc::LIST_VOLUMES, 2, |page| {
            let status = page.entries[0].status.mut_or_insert_default();
            status.published_node_ids = vec!["a-stranger".into()];
            let condition = status.volume_condition.mut_or_insert_default();
            (condition.abnormal, condition.message) = (true, "degraded\n\x1b[2J".into());
        });
        let (entry, volume) = (berth.json(LIST)[0].take(), rig.array.only());
        let shown = ["size_bytes", "context", "nodes", "abnormal"].map(|key| &entry[key]);
        assert_eq!(json!(shown), json!([1 << 30, volume.context, ["a-stranger"], true]));
        let table = berth.ok(LIST);
        assert!(table.contains("degraded") && table.lines().count() == 2 && !table.contains('\x1b'), "{table}");

        san.tamper(rpc::LIST_VOLUMES, 1, |page| page.entries.clear());
        assert_eq!((berth.json(LIST), berth.volume("db")["state"].take()), (json!([]), json!("ready")));
    });
}

#[test]
fn the_snapshots_of_one_volume_are_asked_for_by_its_id() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        for (volume, count) in [("db", 4), ("other", 1)] {
            berth.create(volume);
            (0..count).for_each(|number| drop(berth.ok(&format!("snapshot create {volume} {volume}-{number}"))));
        }
        let id = berth.volume("db")["external_id"].take();
        assert_eq!(
            berth.column("snapshot ls --external --plugin san --volume db", "source_volume"),
            [id.as_str().unwrap(); 4]
        );
    });
}
