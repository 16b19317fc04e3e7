"""One signal for each incident, never one for each job. A dispatcher sends them, so connect in `ready()`."""

from django.dispatch import Signal

#: A cause has failed jobs, for the first time or again. Arguments: `incident`, `returned`.
incident_opened = Signal()

#: None of a cause's jobs is failed or being requeued any more. Argument: `incident`.
incident_cleared = Signal()
