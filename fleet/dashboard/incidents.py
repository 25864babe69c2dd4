"""The events that a reader should know of, in words."""

from fleet.dashboard.schema import EventRecord, Incident

WORDS = {
    "check_failed": "{replica} failed the {check} check on version {version}: {detail}",
    "replica_quarantined": "{replica} was quarantined: {reason}",
    "replica_restarting": "{replica} was restarted: {reason}",
    "replica_prepared": "{replica} was restarted as planned: {reason}",
    "replica_failed": "{replica} failed for good: {reason}",
    "replica_stale": "{replica} fell behind: {reason}",
    "replica_readmitted": "{replica} serves again, on version {version}",
    "replica_removed": "{replica} was removed: {reason}",
    "rolled_back": "the reload was rolled back to version {version}",
    "publish_rejected": "a publish was rejected: {reason}",
    "store_failed": "a weight store failed: {reason}",
    "transport_failed": "a transport was abandoned: {reason}",
    "halted": "{reason}",
    "run_opened": "the run was resumed",
}
HARMLESS = {"replica_prepared", "replica_readmitted", "replica_removed", "run_opened"}


def incident_of(event: EventRecord) -> Incident | None:
    if event.event not in WORDS:
        return None
    kind = "replica_prepared" if event.planned else event.event
    text = WORDS[kind].format_map({f: getattr(event, f) for f in event.__struct_fields__})
    others = event.replicas if isinstance(event.replicas, list) else []
    replicas = [event.replica] if event.replica else others
    return Incident(event.step, event.time, kind, replicas, text)
