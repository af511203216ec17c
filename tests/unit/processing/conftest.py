from tests.support.task_components import create_task

__all__ = ["create_task"]
