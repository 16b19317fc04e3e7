"""One signal for each incident, never one for each job. A dispatcher sends them, so connect in `ready()`.

Each has the arguments `count`, of its jobs, and `link`. A receiver that raises gets it again.
"""

from django.dispatch import Signal

#: A cause has failed jobs, for the first time or again. More arguments: `incident`, `returned`.
incident_opened = Signal()
#: None of a cause's jobs is failed or being requeued any more. One more argument: `incident`.
incident_cleared = Signal()
#: Any alert or all-clear, those two included. One more argument: `alert`.
alert_raised = Signal()
