"""The logic that the CLI and the console share. It reads Kafka and sends commands, so queries need no live worker.

Create one `Session`, call its `refresh` to read new records, and pass it to these functions. Every call blocks and is
thread-safe. It raises `UserError` for invalid input, or `KafkaException` for a failure that may be transient.

| Module | Provides |
|---|---|
| `status`, `trends` | `get_status`, `get_causes`, `get_trend_points` |
| `listing` | `get_page`, `iterate_entries` |
| `lookup` | `lookup_record`: one record in the dead-letter topic, a retry tier or the archive |
| `display` | `format_bytes`, `escape_unprintable`, and the redaction behind `Entry.redacted` |
| `commands` | `send_command`, `plan_command`, `wait_for_reply`, `run_command` |
| `plans` | `request_plan`, `build_confirmed_command` |
| `jobs` | `list_jobs`, `get_job`, `list_audit_trail` |
| `repair`, `repair_editor` | payload changes, their diffs, and the commands that apply them |
| `export` | `export_to_file`, `read_export` |
| `imports` | the import of other systems' dead letters and of export files |
| `deployment` | `make_plan`, `check_cluster`: the topics and ACLs that an app needs |
| `handback` | `hand_back` |
| `timestamps` | `parse_time`, `format_time`, `format_time_span` |
"""
