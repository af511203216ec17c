"""The coordinator's state: its own documents in the status topic."""

from topology.formats.status import Alert, Classification, Document, History, Job, JobSpec, Pause
from topology.formats.status_view import StatusView
from topology.kafka.record_collector import RecordCollector
from topology.tasks.context import TaskControl

_COORDINATOR_DOCUMENT_TYPES = (Job, JobSpec, Pause, Classification, Alert, History)


class CoordinatorStore:
    def __init__(self, task: TaskControl, status_view: StatusView, collector: RecordCollector) -> None:
        """`status_view` must have been read up to the end of the status topic."""
        self._task, self._collector = task, collector
        self.view = StatusView()  # includes the writes that are not committed yet
        for document_type in _COORDINATOR_DOCUMENT_TYPES:
            for document in status_view.get_all(document_type):
                self.view.put(document)
        self._write_buffer: dict[str, Document | None] = {}  # by key; None deletes the document

    def put(self, document: Document, *, urgent: bool = True) -> None:
        self.view.put(document)
        self._write_buffer[document.key()] = document
        self._task.request_commit(urgent=urgent)

    def delete(self, key: str) -> None:
        self.view.remove(key)
        self._write_buffer[key] = None
        self._task.request_commit()

    def prepare_commit(self) -> None:
        for key, document in self._write_buffer.items():
            if document is None:
                self._collector.delete_document(key)
            else:
                self._collector.publish_document(document)
        self._write_buffer = {}
