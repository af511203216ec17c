"""The audit trail lists the dead letters that `dead_ttl` expired."""

from confluent_kafka import TopicPartition

from topology.formats.status import Job


def test_show_names_the_job_that_expired_a_record_after_it_left_the_archive(service):
    service.create_topic()
    service.write_config(dead_ttl="1s")
    service.produce([{"fatal": True}, {}, {"fatal": True}])
    service.start_worker()
    service.wait_for_ledger(closed=2)
    expired_ids = sorted(service.read_envelopes("archive"))

    def get_audited_ids():
        return sorted(
            record_id
            for job in service.status_view.get_all(Job)
            for expired_records in job.expired.values()
            for record_id in expired_records.ids
        )

    service.wait_until(lambda: get_audited_ids() == expired_ids, "the audit trail to list the expired ids")
    for future in service.admin.delete_records([TopicPartition(service.get_internal_topic("archive"), 0, -1)]).values():
        future.result()
    assert "after dead_ttl" in service.run_cli("show", expired_ids[1], expect=1).stderr
    assert "dead_ttl" not in service.run_cli("show", expired_ids[0].replace(":0:0:", ":0:1:"), expect=1).stderr
